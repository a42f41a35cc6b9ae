"""The pre-trained language models that a translation model starts from or fuses."""

from dataclasses import dataclass, field
from typing import Any, Self

from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.errors import UserError
from nmt_core.files import PathLike
from nmt_core.models.serialization import ModelBundle
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.models import ModelSettings


@dataclass(frozen=True)
class PretrainedLMs:
    """The models of --source-lm and --target-lm, and their common tokenizer."""

    models: dict[str, Any] = field(default_factory=dict)  # by side: "source" or "target"
    tokenizer: SentencePieceTokenizer | None = None

    @classmethod
    def load(cls, **paths: PathLike | None) -> Self:
        """Load the language models whose `paths` are given by side, as `source=` and `target=`."""
        bundles = {side: ModelBundle.load(path) for side, path in paths.items() if path is not None}
        for side, bundle in bundles.items():
            require_feature(bundle.model.settings, Feature.PRETRAINED_LM, paths[side])
            if bundle.text.right_to_left:
                raise UserError(f"--{side}-lm must be left-to-right, but {paths[side]} is not")
        tokenizers = {b.text.tokenizer.digest: b.text.tokenizer for b in bundles.values()}
        if len(tokenizers) > 1:
            raise UserError("--source-lm and --target-lm need one vocabulary; see --subwords")
        models = {side: bundle.model for side, bundle in bundles.items()}
        return cls(models, next(iter(tokenizers.values()), None))

    def add_required_settings(
        self, settings_class: type[ModelSettings], overrides: dict[str, Any]
    ) -> dict[str, Any]:
        """Return `overrides` with the values that a `settings_class` must share with the models."""
        require_feature(settings_class, Feature.LM_INITIALIZATION)
        if overrides.get("fused") and "source" not in self.models:
            raise UserError(f"--fused {overrides['fused']} has no effect without --source-lm")
        for side, lm in self.models.items():
            required = settings_class.get_settings_from_lm(side, lm.settings)
            required["right_to_left"] = False
            for name, value in sorted(required.items()):
                if overrides.get(name, value) != value:
                    raise UserError(
                        f"--{side}-lm needs {to_cli_flag(name)} {value}, not {overrides[name]}"
                    )
            overrides = overrides | required
        return overrides
