"""Building the engine that runs saved models: a model, an ensemble, an export or a system."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from nmt_core.errors import UserError
from nmt_core.files import PathLike, hash_file, read_json, wrap_load_errors
from nmt_core.inference.ctranslate2_engine import (
    EXPORT_CONFIG_FILE,
    EXPORT_WEIGHTS_FILE,
    CTranslate2Engine,
)
from nmt_core.inference.engines import Engine, TorchEngine
from nmt_core.inference.ensemble import Ensemble
from nmt_core.inference.reranking import Reranker, Rescorer, get_feature_name
from nmt_core.models.serialization import (
    CONFIG_FILE,
    SYSTEM_FILE,
    ModelBundle,
    TextConfig,
    find_model_directory,
    find_system_directory,
    merge_text_configs,
)
from nmt_core.models.weights_file import verify_checksum
from nmt_core.settings.features import Feature, require_feature


def is_exported(path: PathLike) -> bool:
    """Return whether `path` is a directory that `nmt export` wrote."""
    return Path(path, EXPORT_CONFIG_FILE).exists()


def resolve_model_directory(path: PathLike) -> Path:
    """Return the absolute directory of the model, export or system that `path` names."""
    if is_exported(path) or find_system_directory(path):
        return Path(path).absolute()
    return find_model_directory(path).absolute()


def load_text_config(path: PathLike) -> TextConfig:
    """Return the text configuration of the model, export or system at `path`."""
    if system_directory := find_system_directory(path):
        return TextConfig.load(system_directory, SYSTEM_FILE)
    if is_exported(path):
        return TextConfig.load(Path(path), EXPORT_CONFIG_FILE)
    return TextConfig.load(find_model_directory(path), CONFIG_FILE)


def hash_model(path: PathLike) -> str:
    """Return a hash of the weights and vocabulary at `path`, independent of their location."""
    if system_directory := find_system_directory(path):
        return hash_file(system_directory / SYSTEM_FILE)  # which names its models by their hashes
    directory = Path(path) if is_exported(path) else find_model_directory(path)
    digests = [hash_file(weights_path) for weights_path in sorted(directory.glob("model.*"))]
    digests.append(load_text_config(path).tokenizer.digest)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def load_engine(paths: Sequence[PathLike], device: torch.device) -> tuple[Engine, TextConfig]:
    """Return an engine on `device` and its text configuration. Several `paths` make an ensemble."""
    text = merge_text_configs({str(path): load_text_config(path) for path in paths}, "an ensemble")
    if len(paths) > 1:
        return _load_ensemble(paths, text, device), text
    (path,) = paths
    if is_exported(path):
        _verify_export(Path(path))
        return CTranslate2Engine(Path(path), text, device), text
    if system_directory := find_system_directory(path):
        return _load_system(system_directory, device), text
    model = ModelBundle.load(path).model
    require_feature(model.settings, Feature.TRANSLATION, path)
    return TorchEngine(model.to(device), text, [str(path)]), text


def load_reranker(
    models: Sequence[PathLike],
    scorers: Sequence[PathLike],
    device: torch.device,
    nbest: int,
    weights: Mapping[str, float] | None = None,
) -> Reranker:
    """Return a reranker on `device`, in which `scorers` score the `nbest` hypotheses of `models`.

    `weights` maps feature names to weights. Without them the order of the search is kept.
    """
    engine, text = load_engine(models, device)
    if isinstance(engine, TorchEngine):
        engine.require_feature(Feature.RERANKING)
    scorers_by_feature: dict[str, list[ModelBundle]] = {}
    for path in scorers:
        scorer = ModelBundle.load(path)
        require_feature(scorer.model.settings, Feature.CANDIDATE_SCORING, path)
        feature_name = get_feature_name(scorer, text, str(path))
        scorer.model.to(device)
        scorers_by_feature.setdefault(feature_name, []).append(scorer)
    return Reranker(engine, text, scorers_by_feature, nbest, weights)


def load_rescorer(
    paths: Sequence[PathLike], scorer_path: PathLike, device: torch.device
) -> Rescorer:
    """Return an engine on `device` that orders the beam of `paths` by `scorer_path` alone."""
    reranker = load_reranker(paths, [scorer_path], device, nbest=1)
    weights = dict.fromkeys(reranker.feature_names, 0.0) | dict.fromkeys(reranker.scorers, 1.0)
    return Rescorer(reranker.engine, reranker.text, reranker.scorers, reranker.nbest, weights)


def _load_ensemble(
    paths: Sequence[PathLike], text: TextConfig, device: torch.device
) -> TorchEngine:
    """Return an engine for the ensemble of `paths`, whose common configuration is `text`."""
    members = []
    for path in paths:
        if is_exported(path):
            raise UserError(
                f"ensembling requires torch models, but {path} is exported; use the original"
            )
        member = ModelBundle.load(path).model
        require_feature(member.settings, Feature.TRANSLATION, path)
        require_feature(member.settings, Feature.ENSEMBLING, path)
        members.append(member)
    return TorchEngine(Ensemble(members).to(device), text, [str(path) for path in paths])


def _load_system(directory: Path, device: torch.device) -> Reranker:
    """Return the reranker that `nmt rerank` or `nmt system` saved in `directory`."""
    config = read_json(directory / SYSTEM_FILE)
    with wrap_load_errors(directory / SYSTEM_FILE):
        models = [directory / name for name in config["models"]]
        scorers = [directory / name for name in config["scorers"]]
        return load_reranker(models, scorers, device, config["nbest"], config["weights"])


def _verify_export(directory: Path) -> None:
    """Compare the weights of the export in `directory` with its checksum, if it has one."""
    if expected := read_json(directory / EXPORT_CONFIG_FILE).get("model_sha256"):
        weights_path = directory / EXPORT_WEIGHTS_FILE
        with wrap_load_errors(weights_path):
            verify_checksum(weights_path, hash_file(weights_path), expected)
