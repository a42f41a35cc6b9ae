"""The perplexity of a text under saved language models."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nmt_core.data.arguments import TextSource, iter_text, parse_text
from nmt_core.data.vocabulary import UNK_ID, tokenize_words
from nmt_core.devices import select_device, wrap_oom_error
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.evaluation.bootstrap import compute_mean_interval
from nmt_core.files import PathLike
from nmt_core.inference.lm_evaluation import compute_log_probs
from nmt_core.inference.scoring import score_texts
from nmt_core.models.averaging import ModelPaths, resolve_model_paths
from nmt_core.models.serialization import VOCABULARY_FILE, ModelBundle
from nmt_core.models.word_bundle import WordFolder
from nmt_core.models.word_model import build_single_stream
from nmt_core.settings.base import get_field_names
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.search import MAX_SCORED_TOKENS
from nmt_core.settings.word_lm import EvaluationSettings

BOOTSTRAP_BLOCK_COUNT = 100  # contiguous blocks of the text, for the block bootstrap


@dataclass(frozen=True)
class Perplexity:
    """The exponential of the mean loss. Only perplexities over the same tokens are comparable."""

    losses: np.ndarray = field(repr=False)  # in nats, of each word; for subwords, of each line
    counts: np.ndarray = field(repr=False)  # the number of tokens that each loss sums over
    unknown: int = 0  # the number of words that were scored as <unk>
    kind: str = "perplexity per word"

    @property
    def perplexity(self) -> float:
        """The perplexity of the whole text."""
        return math.exp(self.losses.sum() / self.counts.sum())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval, from a block bootstrap over the text."""
        low, high = compute_mean_interval(self.losses, self.counts, BOOTSTRAP_BLOCK_COUNT)
        return math.exp(low), math.exp(high)

    def ratio_interval(self, other: "Perplexity") -> tuple[float, float]:
        """Return the 95% interval of this perplexity divided by `other`, of the same text."""
        return Perplexity(self.losses - other.losses, self.counts).interval

    def to_dict(self) -> dict[str, Any]:
        """Return the figures that `nmt lm eval --json` prints."""
        return {
            "perplexity": self.perplexity,
            "perplexity_interval": self.interval,
            "tokens": int(self.counts.sum()),
            "unknown": self.unknown,
            "kind": self.kind,
        }

    def __str__(self) -> str:
        low, high = self.interval
        unk_suffix = f", of which {self.unknown:,} are <unk>" if self.unknown else ""
        return (
            f"{self.kind}: {self.perplexity:.2f} [{low:.2f}, {high:.2f}], "
            f"over {self.counts.sum():,} tokens{unk_suffix}"
        )


def perplexity(
    model: ModelPaths,
    text: TextSource,
    device: str | None = None,
    *,
    lang: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Perplexity:
    """Return the perplexity of a text under a language model, with its confidence interval.

    Args:
        model: A model directory or `Run`. Several word-level models form an ensemble.
        text: A file, or an iterable of lines.
        device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        lang: The side to select from a file of pairs.
        encoding: The encoding of a file that is not UTF-8.
        **options: The options of `nmt lm eval`, such as `cache=500` or `dynamic=True`.
    """
    setting_names = get_field_names(EvaluationSettings)
    if unknown_names := options.keys() - setting_names:
        raise make_unknown_name_error("setting", min(unknown_names), sorted(setting_names))
    paths = resolve_model_paths(model)
    text = parse_text(text, "text", encoding)
    settings = EvaluationSettings(**options)
    torch_device = select_device(device)
    if Path(paths[0], VOCABULARY_FILE).exists():
        return _compute_word_perplexity(paths, text, lang, settings, torch_device)
    return _compute_subword_perplexity(paths, text, lang, settings, torch_device)


def compute_ensemble_perplexity(*members: Perplexity) -> Perplexity:
    """Return the perplexity of the mean of the probabilities that `members` gave each word."""
    losses = math.log(len(members)) - np.logaddexp.reduce([-member.losses for member in members])
    return Perplexity(losses, members[0].counts, members[0].unknown)


def _compute_word_perplexity(
    paths: list[PathLike],
    text: TextSource,
    lang: str | None,
    settings: EvaluationSettings,
    device: torch.device,
) -> Perplexity:
    bundles = [WordFolder.load(path) for path in paths]
    vocabulary = bundles[0].vocabulary
    for path, bundle in zip(paths, bundles, strict=True):
        require_feature(bundle.model.settings, Feature.PERPLEXITY, path)
        if len(paths) > 1:
            require_feature(bundle.model.settings, Feature.LM_ENSEMBLING, path)
        if bundle.vocabulary != vocabulary:
            raise UserError(
                f"{paths[0]} and {path} cannot be an ensemble: their vocabularies differ "
                f"({len(vocabulary):,} and {len(bundle.vocabulary):,} words)"
            )
    if settings.uses_adaptation and not any(map(_is_adaptable, bundles)):
        require_feature(bundles[0].model.settings, Feature.TEST_TIME_ADAPTATION, paths[0])
    token_ids = vocabulary.encode(tokenize_words(text, lang))
    counts = np.ones(len(token_ids), int)
    unk_count = int((token_ids == UNK_ID).sum())
    members = [
        Perplexity(-_score_words(bundle, token_ids, settings, device), counts, unk_count)
        for bundle in bundles
    ]
    return compute_ensemble_perplexity(*members)


def _is_adaptable(bundle: WordFolder) -> bool:
    return bundle.model.settings.supports_feature(Feature.TEST_TIME_ADAPTATION)


def _score_words(
    bundle: WordFolder, token_ids: np.ndarray, settings: EvaluationSettings, device: torch.device
) -> np.ndarray:
    """Return the log-probability [N] of `token_ids`, adapting the model if it supports that."""
    with wrap_oom_error("--cache"):
        if settings.uses_adaptation and _is_adaptable(bundle):
            model = bundle.model.to(device)
            text = build_single_stream(token_ids, device)
            adapted_log_probs = compute_log_probs(model, bundle.grad_mean_squares, text, settings)
            log_probs = adapted_log_probs.cpu().double().numpy()
        else:
            log_probs = bundle.model.score_text(token_ids, device)
    if not np.isfinite(log_probs).all():
        hint = f"; use a --dynamic-rate below {settings.dynamic_rate}" if settings.dynamic else ""
        raise UserError(f"the model's log-probabilities are not finite{hint}")
    return log_probs


def _compute_subword_perplexity(
    paths: list[PathLike],
    text: TextSource,
    lang: str | None,
    settings: EvaluationSettings,
    device: torch.device,
) -> Perplexity:
    bundle = ModelBundle.load(paths[0])
    require_feature(bundle.model.settings, Feature.PERPLEXITY, paths[0])
    if len(paths) > 1:
        require_feature(bundle.model.settings, Feature.LM_ENSEMBLING, paths[0])
    if settings.uses_adaptation:
        require_feature(bundle.model.settings, Feature.TEST_TIME_ADAPTATION, paths[0])
    lines = iter_text(text, lang or bundle.text.tgt_lang)
    encoded_lines = bundle.text.tokenizer.encode([line.strip() for line in lines])
    for line_number, ids in enumerate(encoded_lines, start=1):
        if len(ids) > MAX_SCORED_TOKENS:
            raise UserError(
                f"line {line_number} has {len(ids):,} tokens, "
                f"expected at most {MAX_SCORED_TOKENS:,} for scoring"
            )
    sequences = [bundle.text.apply_direction(ids) for ids in encoded_lines if ids]
    if not sequences:
        raise UserError("no words in the text, expected at least one non-blank line")
    log_probs, counts = zip(*score_texts(bundle.model.to(device), sequences), strict=True)
    kind = f"{bundle.model.perplexity_name} per subword"
    return Perplexity(-np.array(log_probs), np.array(counts), kind=kind)
