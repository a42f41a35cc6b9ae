"""A model directory: three self-contained files, whose loading runs no pickled code.

Subword and word-level models are both written by `save_model` and read by `read_model`.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from nmt_core.data.normalization import VocabularyNormalizer, normalize_text
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.errors import UserError
from nmt_core.files import (
    PathLike,
    read_json,
    wrap_load_errors,
    wrap_write_errors,
    write_bytes,
    write_json,
)
from nmt_core.models.migrations import FORMAT_VERSION, migrate_weights, validate_format_version
from nmt_core.models.registry import build_model, get_model_family
from nmt_core.models.weights_file import (
    get_unique_state_dict,
    load_weights,
    read_weights,
    serialize_weights,
)
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.features import FamilySettings

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "subwords.model"
VOCABULARY_FILE = "words.json"
SYSTEM_FILE = "system.json"
FINAL_DIRECTORY = "final"
BUNDLED_DIRECTORY = Path(__file__).parent.parent / "bundled"
MIN_INPUT_LIMIT_TOKENS = 64


def find_system_directory(name: PathLike) -> Path | None:
    """Return the directory with the system.json that `rerank` or `system` wrote to `name`."""
    for directory in (Path(name), Path(name, FINAL_DIRECTORY)):
        if (directory / SYSTEM_FILE).is_file():
            return directory
    return None


def find_model_directory(name: PathLike) -> Path:
    """Return the subword model directory at the path `name`, or else the bundled one so named."""
    bundled = {
        path.parent.name: path.parent for path in BUNDLED_DIRECTORY.glob(f"*/{WEIGHTS_FILE}")
    }
    is_local = any(Path(name, file).exists() for file in (CONFIG_FILE, WEIGHTS_FILE, "run.json"))
    directory = Path(name) if is_local else bundled.get(str(name), Path(name))
    if (directory / VOCABULARY_FILE).is_file():
        raise UserError(f"{name} is a word-level model for nmt lm, expected a subword model")
    if system_directory := find_system_directory(name):
        raise UserError(
            f"{name} is a whole system, expected one model; its models are in {system_directory}"
        )
    if not (directory / WEIGHTS_FILE).is_file():
        raise UserError(
            f"{directory} is not a model directory: it has no {WEIGHTS_FILE} "
            f"(bundled: {', '.join(sorted(bundled))})"
        )
    return directory


def save_model(
    directory: Path,
    settings: FamilySettings,
    tensors: dict[str, Tensor],
    config: Mapping[str, Any],
    files: Mapping[str, bytes],
) -> None:
    """Write a model directory. The weights are last, so a directory that has them is complete.

    Args:
        directory: The model directory, which is created if it does not exist.
        settings: The model's settings, which name its family.
        tensors: The content of the weights file.
        config: Further entries of config.json.
        files: The content of the tokenizer's or vocabulary's files, by name.
    """
    weights_content = serialize_weights(tensors, directory / WEIGHTS_FILE)
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    model_config = {"family": settings.family, "settings": asdict(settings)}
    _write_config(directory / CONFIG_FILE, {**config, **model_config})
    for name, content in files.items():
        write_bytes(directory / name, content)
    write_bytes(directory / WEIGHTS_FILE, weights_content)


class SavedModel(NamedTuple):
    """What `read_model` returns."""

    model: Any  # untrained, with the saved settings
    tensors: dict[str, Tensor]
    version: int  # the format in which `tensors` are named


def read_model(directory: Path, vocab_size: int) -> SavedModel:
    """Build the model that `directory` describes, over `vocab_size` tokens; read its tensors."""
    config = read_json(directory / CONFIG_FILE)
    with wrap_load_errors(directory / CONFIG_FILE):
        validate_format_version(config["format_version"], directory / CONFIG_FILE)
        settings = get_model_family(config["family"]).settings_class(**config["settings"])
        model = build_model(settings, vocab_size)
    return SavedModel(model, *read_weights(directory / WEIGHTS_FILE))


def _write_config(path: Path, config: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **config})


@dataclass(frozen=True)
class TextConfig:
    """The tokenizer, languages and preprocessing of a subword model, for any inference engine."""

    tokenizer: SentencePieceTokenizer
    src_lang: str
    tgt_lang: str
    max_source_length: int  # in tokens, among the training sentences
    right_to_left: bool = False
    normalized_vocabulary: bool = False  # `tokenizer` was trained on normalized source text

    @cached_property
    def normalize_source(self) -> Callable[[str], str]:
        """The function that converts source text to the form that the model was trained on."""
        if self.normalized_vocabulary:
            return normalize_text
        return VocabularyNormalizer(self.tokenizer, self.src_lang, self.tgt_lang)

    def apply_direction(self, ids: list[int]) -> list[int]:
        """Return `ids`, reversed for a right-to-left model. The conversion is its inverse too.

        The source is reversed as well as the target. That keeps aligned words at similar
        positions, so the model converges as fast as a left-to-right one.
        """
        return ids[::-1] if self.right_to_left else ids

    @property
    def max_input_length(self) -> int:
        """The source length limit in tokens: on much longer inputs, a model omits words."""
        return max(self.max_source_length, MIN_INPUT_LIMIT_TOKENS)

    def to_dict(self) -> dict[str, Any]:
        """Return the entries that `load` needs in a configuration file."""
        return {
            "src_lang": self.src_lang,
            "tgt_lang": self.tgt_lang,
            "longest_source": self.max_source_length,
            "right_to_left": self.right_to_left,
            "normalized_vocabulary": self.normalized_vocabulary,
            "subwords_sha256": self.tokenizer.digest,
        }

    def save(self, directory: Path, config_name: str, extra_config: dict[str, Any]) -> None:
        """Write the tokenizer, and the file `config_name` with `extra_config`, to `directory`."""
        _write_config(directory / config_name, self.to_dict() | extra_config)
        write_bytes(directory / TOKENIZER_FILE, self.tokenizer.model)

    @classmethod
    def load(cls, directory: Path, config_name: str) -> Self:
        """Load the tokenizer and the file `config_name` from `directory`."""
        config = read_json(directory / config_name)
        tokenizer = SentencePieceTokenizer.load(directory / TOKENIZER_FILE)
        with wrap_load_errors(directory / config_name):
            validate_format_version(config["format_version"], directory / config_name)
            if config["subwords_sha256"] != tokenizer.digest:
                raise UserError(
                    f"{directory / TOKENIZER_FILE} is not the one this model was trained with: "
                    f"checksum {tokenizer.digest[:12]}, expected {config['subwords_sha256'][:12]}"
                )
            return cls(
                tokenizer,
                config["src_lang"],
                config["tgt_lang"],
                config["longest_source"],
                bool(config.get("right_to_left")),
                config.get("normalized_vocabulary", False),
            )


def merge_text_configs(texts: Mapping[str, TextConfig], purpose: str) -> TextConfig:
    """Return the text configuration that the models of `texts`, by name, must have in common.

    `purpose` completes the error message "cannot be ...", as in "averaged".
    """
    (first_name, first), *others = texts.items()
    for name, text in others:
        prefix = f"{first_name} and {name} cannot be {purpose}"
        if (text.src_lang, text.tgt_lang) != (first.src_lang, first.tgt_lang):
            raise UserError(
                f"{prefix}: their languages differ ({first.src_lang}-{first.tgt_lang} and "
                f"{text.src_lang}-{text.tgt_lang})"
            )
        if text.tokenizer.digest != first.tokenizer.digest:
            raise UserError(f"{prefix}: their vocabularies differ, expected the same tokenizer")
        if text.right_to_left != first.right_to_left:
            raise UserError(f"{prefix}: only one decodes right to left, expected both or neither")
    return replace(first, max_source_length=min(text.max_source_length for text in texts.values()))


def diff_architectures(first: FamilySettings, second: FamilySettings) -> str:
    """Return the flags in which the architectures `first` and `second` differ, comma-separated."""
    if first.family != second.family:
        return "--preset"
    return ", ".join(
        to_cli_flag(name)
        for name, value in first.architecture.items()
        if second.architecture[name] != value
    )


@dataclass(frozen=True)
class ModelBundle:
    """The content of a subword model's directory, in memory."""

    model: Any  # a SequenceModel
    text: TextConfig

    def save(self, directory: Path) -> None:
        """Write the model's files to `directory`."""
        tensors = get_unique_state_dict(self.model)
        files = {TOKENIZER_FILE: self.text.tokenizer.model}
        save_model(directory, self.model.settings, tensors, self.text.to_dict(), files)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load the model directory or bundled model `path` on the CPU, in evaluation mode."""
        directory = find_model_directory(path)
        text = TextConfig.load(directory, CONFIG_FILE)
        model, tensors, version = read_model(directory, len(text.tokenizer))
        with wrap_load_errors(directory / WEIGHTS_FILE):
            load_weights(model, migrate_weights(tensors, model, version), directory / WEIGHTS_FILE)
        return cls(model.eval(), text)
