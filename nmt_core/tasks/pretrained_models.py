"""The trained models that a run starts from or learns from, and the settings that they dictate."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from nmt_core.data.arguments import parse_path, parse_paths
from nmt_core.data.languages import get_base_language
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.errors import UserError
from nmt_core.files import PathLike
from nmt_core.inference.loading import hash_model, is_exported, load_text_config
from nmt_core.inference.translator import Translator
from nmt_core.log import log
from nmt_core.models.averaging import ModelPaths, StateDict, resolve_model_paths
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import (
    ModelBundle,
    diff_architectures,
    find_system_directory,
    merge_text_configs,
)
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.models import ModelSettings
from nmt_core.settings.presets import (
    DEFAULT_PRESET,
    PRESETS,
    SizingInputs,
    get_preset,
    resolve_settings,
)
from nmt_core.settings.training import FINE_TUNE_LR_SCALE, RunSettings
from nmt_core.tasks.pretrained_lms import PretrainedLMs

TOKENIZER_FIELDS = {"vocab_size", "subword_type"}
DEPTH_FIELDS = {"encoder_layers", "decoder_layers"}


@dataclass(frozen=True)
class PretrainedModels:
    """The models of --init, --teacher, --subwords, --source-lm and --target-lm.

    A run takes its tokenizer from `init` or `tokenizer`; or else, unless it is told to train one,
    from the first teacher.
    """

    init: ModelBundle | None = None
    teachers: list[PathLike] = field(default_factory=list)
    hashes: dict[str, Any] = field(default_factory=dict)  # part of the run's request
    tokenizer: SentencePieceTokenizer | None = None
    lms: PretrainedLMs = field(default_factory=PretrainedLMs)

    @classmethod
    def load(
        cls,
        init: PathLike | None,
        teacher: ModelPaths | None,
        subwords: PathLike | None = None,
        source_lm: PathLike | None = None,
        target_lm: PathLike | None = None,
    ) -> Self:
        """Load and hash the models. The arguments are those of `nmt_core.train`."""
        init = None if init is None else parse_path(init, "init")
        subwords = None if subwords is None else parse_path(subwords, "subwords")
        source_lm = None if source_lm is None else parse_path(source_lm, "source_lm")
        target_lm = None if target_lm is None else parse_path(target_lm, "target_lm")
        lms = PretrainedLMs.load(source=source_lm, target=target_lm)
        if lms.models and (init is not None or subwords is not None):
            raise UserError("--source-lm and --target-lm do not go with --init or --subwords")
        if init is not None and subwords is not None:
            raise UserError("--init keeps its model's vocabulary, so leave out --subwords")

        tokenizer = lms.tokenizer if subwords is None else load_text_config(subwords).tokenizer
        teachers = [] if teacher is None else resolve_model_paths(parse_paths(teacher, "teacher"))
        init_bundle = None if init is None else ModelBundle.load(init)
        paths = {"init": init, "source_lm": source_lm, "target_lm": target_lm}
        hashes: dict[str, Any] = {
            f"{name}_sha256": hash_model(path) for name, path in paths.items() if path is not None
        }
        if teachers:
            hashes["teacher_sha256"] = [hash_model(path) for path in teachers]
        if tokenizer:
            hashes["subwords_sha256"] = tokenizer.digest
        return cls(init_bundle, teachers, hashes, tokenizer, lms)

    def resolve_languages(self, src_lang: str | None, tgt_lang: str | None) -> tuple[Any, Any]:
        """Return `src_lang` and `tgt_lang`, checked against the models', which fill in a None."""
        configs = {f"--teacher {path}": load_text_config(path) for path in self.teachers}
        if self.init:
            configs["--init"] = self.init.text
        for name, config in configs.items():
            for side, requested, actual in (
                ("from", src_lang, config.src_lang),
                ("into", tgt_lang, config.tgt_lang),
            ):
                if requested and get_base_language(requested) != get_base_language(actual):
                    raise UserError(f"{name} translates {side} {actual}, not {side} {requested}")
            src_lang, tgt_lang = src_lang or config.src_lang, tgt_lang or config.tgt_lang
        return src_lang, tgt_lang

    def get_settings_class(self, preset: str | None) -> type[ModelSettings]:
        """Return the family of the model to train: that of `preset`, or else that of `init`."""
        if preset is None and self.init:
            return type(self.init.model.settings)
        return get_preset(preset or DEFAULT_PRESET).family

    def select_tokenizer(self, overrides: Mapping[str, Any]) -> SentencePieceTokenizer | None:
        """Return the tokenizer that the run inherits; None if it trains one with `overrides`."""
        tokenizer_overrides = sorted(TOKENIZER_FIELDS & overrides.keys())
        tokenizer = self.init.text.tokenizer if self.init else self.tokenizer
        if tokenizer and tokenizer_overrides:
            option = "--init" if self.init else "--subwords"
            if self.lms.models:
                option = f"--{next(iter(self.lms.models))}-lm"
            flag = to_cli_flag(tokenizer_overrides[0])
            raise UserError(f"{option} keeps its model's vocabulary, so leave out {flag}")
        if tokenizer is None and self.teachers and not tokenizer_overrides:
            return load_text_config(self.teachers[0]).tokenizer
        return tokenizer

    def resolve_settings(
        self, preset: str | None, sizing_inputs: SizingInputs, overrides: dict[str, Any]
    ) -> RunSettings:
        """Return the run's settings: the user's `overrides`, what the models dictate, `preset`."""
        settings_class = self.get_settings_class(preset)
        tokenizer = self.select_tokenizer(overrides)
        if tokenizer:
            overrides = overrides | {"vocab_size": len(tokenizer)}
        if self.lms.models:
            overrides = self.lms.add_required_settings(settings_class, overrides)
        elif settings_class.requires_pretrained_lm and not self.init:
            raise UserError(f"--preset {preset} needs --source-lm, --target-lm or both")

        preset = preset or settings_class.family
        starts_from_teacher = (
            Feature.TEACHER_INITIALIZATION in settings_class.features
            and self.teachers
            and overrides.get("inherit") != "off"
        )
        if self.init:
            settings = _resolve_fine_tuning(self.init, preset, sizing_inputs, overrides)
        elif starts_from_teacher:
            student_overrides = self._copy_teacher_architecture(tokenizer, overrides)
            settings = resolve_settings(preset, sizing_inputs, student_overrides)
            if settings.techniques.inherit == "all":
                settings = _scale_fine_tune_lr(settings, overrides)
        else:
            settings = resolve_settings(preset, sizing_inputs, overrides)
        for feature in settings.list_required_features(has_teachers=bool(self.teachers)):
            require_feature(settings.model, feature)
        self._validate_teachers(settings)
        return settings

    def get_teacher_state_dict(self, settings: RunSettings) -> StateDict:
        """Return the first teacher's weights that a student with these `settings` starts from."""
        inherit = settings.techniques.inherit
        if not self.teachers or self.init or inherit == "off":
            return {}
        if not settings.model.supports_feature(Feature.TEACHER_INITIALIZATION):
            return {}
        teacher: Any = ModelBundle.load(self.teachers[0]).model
        if inherit == "encoder":
            del teacher.decoder, teacher.decoder_norm
        return teacher.state_dict()

    def load_word_teachers(
        self, settings: RunSettings, tokenizer: SentencePieceTokenizer, device: torch.device
    ) -> list[TranslationModel]:
        """Return the teachers on `device` if `settings` ask for word-level distillation.

        They must have the student's `tokenizer`.
        """
        if settings.techniques.distil != "word":
            return []
        teachers = []
        for path in self.teachers:
            if load_text_config(path).tokenizer.digest != tokenizer.digest:
                raise UserError(
                    f"--distil word compares probabilities token by token, but {path} has another "
                    "vocabulary than the student. Let the student take the teacher's (leave out "
                    "--vocab-size, --subword-type and --init), or use --distil sequence"
                )
            teacher = Translator.load(path, str(device)).model
            require_feature(teacher.settings, Feature.WORD_TEACHER, path)
            teachers.append(teacher)
        return teachers

    def _validate_teachers(self, settings: RunSettings) -> None:
        techniques = settings.techniques
        configs = {str(path): load_text_config(path) for path in self.teachers}
        if not configs:
            for name in ("distil", "inherit", "teacher_beam"):
                if name in techniques.non_default_fields:
                    raise UserError(
                        f"{to_cli_flag(name)} {getattr(techniques, name)} has no effect without "
                        "--teacher"
                    )
        elif techniques.distil != "word":
            merge_text_configs(configs, "an ensemble")
        elif any(c.right_to_left != settings.data.right_to_left for c in configs.values()):
            raise UserError("--distil word needs teachers that decode in the student's direction")

    def _copy_teacher_architecture(
        self, tokenizer: SentencePieceTokenizer | None, overrides: dict[str, Any]
    ) -> dict[str, Any]:
        """Return `overrides` with the first teacher's architecture. The depths may differ."""
        path = self.teachers[0]
        is_one_model = not (is_exported(path) or find_system_directory(path))
        teacher = ModelBundle.load(path) if is_one_model else None
        if not (
            teacher
            and tokenizer
            and tokenizer.digest == teacher.text.tokenizer.digest
            and teacher.model.settings.supports_feature(Feature.WEIGHT_SOURCE)
        ):
            log.warning(
                f"the student cannot start from the weights of {path}: "
                "only a Transformer with the student's vocabulary can initialize it"
            )
            return overrides | {"inherit": "off"}
        architecture = teacher.model.settings.architecture
        for name, value in sorted(architecture.items()):
            if name not in DEPTH_FIELDS and overrides.get(name, value) != value:
                raise UserError(
                    f"the student starts from the teacher's weights, so {to_cli_flag(name)} must "
                    f"be {value}, not {overrides[name]}; or use --inherit off"
                )
        return architecture | overrides


def _resolve_fine_tuning(
    init: ModelBundle, preset: str, sizing_inputs: SizingInputs, overrides: dict[str, Any]
) -> RunSettings:
    """Return settings with the architecture and direction of `init`, and a lower learning rate."""
    overrides = {"right_to_left": init.text.right_to_left} | overrides
    if overrides["right_to_left"] != init.text.right_to_left:
        raise UserError("--init keeps its model's direction, so leave out --right-to-left")
    init_settings = init.model.settings

    if required := get_preset(preset).family.get_settings_from_base(init_settings):
        for name, value in sorted(required.items()):
            if overrides.get(name, value) != value:
                raise UserError(
                    f"--init keeps its model's architecture, so {to_cli_flag(name)} must be "
                    f"{value}, not {overrides[name]}"
                )
        return resolve_settings(preset, sizing_inputs, required | overrides)  # its stages set rates

    if preset in PRESETS and preset != init_settings.family:
        raise UserError(
            f"--init has family={init_settings.family!r}, so leave out --preset {preset}"
        )
    settings = resolve_settings(preset, sizing_inputs, init_settings.architecture | overrides)
    if flags := diff_architectures(init_settings, settings.model):
        raise UserError(f"--init keeps its model's architecture, so cannot change {flags}")
    return _scale_fine_tune_lr(settings, overrides)


def _scale_fine_tune_lr(settings: RunSettings, overrides: Mapping[str, Any]) -> RunSettings:
    """Return `settings` with a fine-tuning learning rate, unless `overrides` set one."""
    if "learning_rate" in overrides:
        return settings
    lr = round(FINE_TUNE_LR_SCALE * settings.training.learning_rate, 7)
    return replace(settings, training=replace(settings.training, learning_rate=lr))
