"""Tuning a reranker, and saving it with its models as a system that translates."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nmt_core.data.arguments import PairSource, parse_path
from nmt_core.devices import select_device
from nmt_core.errors import UserError
from nmt_core.evaluation.mert import compute_reranked_bleu, run_mert
from nmt_core.evaluation.oracle import (
    compute_bleu,
    extract_bleu_statistics,
    pad_candidate_lists,
    select_oracle_candidates,
    sum_selected_statistics,
)
from nmt_core.evaluation.scores import Scorer
from nmt_core.files import PathLike, create_directory_atomically
from nmt_core.inference.line_processor import DIVERGED_MESSAGE
from nmt_core.inference.loading import hash_model, load_reranker
from nmt_core.log import log
from nmt_core.models.averaging import ModelPaths, resolve_model_paths
from nmt_core.models.serialization import (
    CONFIG_FILE,
    SYSTEM_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    TextConfig,
    find_model_directory,
)
from nmt_core.settings.system import RerankSettings
from nmt_core.tasks.inputs import read_held_out_pairs


def rerank(
    models: ModelPaths,
    scorers: ModelPaths,
    valid: PairSource,
    out: PathLike,
    *,
    nbest: int | None = None,
    seed: int = 1,
    bleu_tokenizer: str | None = None,
    encoding: str | None = None,
    device: str | None = None,
) -> Path:
    """Tune an n-best reranker for BLEU by MERT, save it as a system, and return the path `out`.

    Args:
        models: The model that generates the candidates; or several, as an ensemble.
        scorers: The translation models, in either direction, and language models that score them.
        valid: The pairs to tune on. Sources too long to translate undivided are left out.
        out: The output directory, which must not exist. The models are copied into it.
        nbest: The number of candidates for each sentence; by default that of `nmt rerank`.
        seed: The seed of MERT's random restarts and directions.
        bleu_tokenizer: The name of a sacreBLEU tokenizer. By default the target language's.
        encoding: The encoding of the files of `valid`, if it is not UTF-8.
        device: A torch device, such as "cpu" or "cuda". By default the best available.
    """
    candidate_count = RerankSettings(nbest).candidates
    model_paths = resolve_model_paths(models, name="models")
    scorer_paths = resolve_model_paths(scorers, name="scorers")
    output_directory = Path(parse_path(out, "out"))
    model_directories = [find_model_directory(path) for path in model_paths]
    scorer_directories = [find_model_directory(path) for path in scorer_paths]
    if seed < 0:
        raise UserError(f"--seed must be at least 0, not {seed}")
    reranker = load_reranker(
        model_directories, scorer_directories, select_device(device), candidate_count
    )
    text = reranker.text
    sources, references = _read_tuning_set(valid, text, encoding)
    Scorer(references, text.tgt_lang, bleu_tokenizer)  # a bad tokenizer fails before the search

    with create_directory_atomically(output_directory) as directory:
        nbest_lists = reranker.generate_line_candidates(sources)
        texts = [candidates.texts for candidates in nbest_lists]
        if not all(texts):
            raise UserError(DIVERGED_MESSAGE)
        features = pad_candidate_lists([candidates.features for candidates in nbest_lists])
        statistics = extract_bleu_statistics(texts, references, text.tgt_lang, bleu_tokenizer)
        weights = run_mert(features, statistics, seed)
        tuning_bleu = _compute_tuning_bleu(features, statistics, weights)
        config = {
            "models": [_copy_model(path, directory) for path in model_directories],
            "scorers": [_copy_model(path, directory) for path in scorer_directories],
            "nbest": candidate_count,
            "weights": dict(zip(reranker.feature_names, weights.tolist(), strict=True)),
            "tuning_bleu": tuning_bleu,
        }
        text.save(directory, SYSTEM_FILE, config)
    summary = ", ".join(f"{name} {bleu:.2f}" for name, bleu in tuning_bleu.items())
    log.info(f"tuned on {len(sources):,} lists of {candidate_count}; their BLEU: {summary}")
    return output_directory


def _read_tuning_set(
    valid: PairSource, text: TextConfig, encoding: str | None
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the sources and references of `valid` whose source is within the input limit."""
    sources = []
    references = []
    pairs = read_held_out_pairs(valid, text.src_lang, text.tgt_lang, encoding=encoding)
    for source, reference in pairs:
        (source_ids,) = text.tokenizer.encode([text.normalize_source(source)])
        if 0 < len(source_ids) <= text.max_input_length:
            sources.append(source)
            references.append(reference)
    if not sources:
        raise UserError(
            f"every --valid source is empty or has over {text.max_input_length} tokens, "
            "expected single sentences"
        )
    return sources, references


def _compute_tuning_bleu(
    features: np.ndarray, statistics: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the BLEU of the search's first candidates, of the reranked ones and of the oracle."""
    oracle_statistics = sum_selected_statistics(statistics, select_oracle_candidates(statistics))
    return {
        "search": float(compute_bleu(statistics[:, 0].sum(axis=0))),
        "reranked": compute_reranked_bleu(features, statistics, weights),
        "oracle": float(compute_bleu(oracle_statistics)),
    }


def _copy_model(model_directory: Path, system_directory: Path) -> str:
    """Copy a model into a subdirectory of `system_directory`, and return that one's name."""
    destination = system_directory / f"model-{hash_model(model_directory)[:12]}"
    destination.mkdir(exist_ok=True)
    for name in (CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE):
        shutil.copyfile(model_directory / name, destination / name)
    return destination.name
