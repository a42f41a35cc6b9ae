"""The sacreBLEU adapter: tokenizer selection, and the only use of sacreBLEU's private members.

Every BLEU and chrF statistic passes through `MetricAdapter`, so scoring, validation and MERT
treat Unicode forms and missing references in the same way.
"""

import logging
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from nmt_core.data.languages import get_base_language
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.evaluation import scripts
from nmt_core.evaluation.inputs import normalize_nfc

ReferenceSets = Sequence[Sequence[str]]  # R sets of N lines

TOKENIZERS = ("13a", "intl", "char", "none", "zh", "ja-mecab", "ko-mecab")
_TOKENIZER_BY_SCRIPT = dict.fromkeys(scripts.UNSPACED_SCRIPTS, "char") | {
    scripts.CHINESE: "zh",
    scripts.JAPANESE: "ja-mecab",
    scripts.KOREAN: "ko-mecab",
}
# Javanese, Pali, Sanskrit, Vietnamese and Zhuang are also written in scripts without spaces.
_MULTI_SCRIPT_LANGUAGES = ("jv", "pi", "sa", "vi", "za")


class MetricAdapter:
    """A sacreBLEU `metric` bound to `reference_sets`. All text is compared in Unicode NFC."""

    def __init__(self, metric: Any, reference_sets: ReferenceSets) -> None:
        self._metric = metric
        self._reference_cache = self._metric._cache_references(_prepare_references(reference_sets))
        self._references_are_nfc = all(_is_nfc(lines) for lines in reference_sets)

    def get_signature(self, systems: Iterable[Sequence[str]] = ()) -> str:
        """Return sacreBLEU's signature for scores of `systems`, each a list of hypotheses.

        The field `norm:nfc` is added if normalization changes a reference or a hypothesis,
        because sacreBLEU itself does not normalize and could then give a different score.
        """
        signature = self._metric.get_signature()
        if not self._references_are_nfc or not all(_is_nfc(lines) for lines in systems):
            signature.update("norm", "nfc")
        return str(signature)

    def preprocess_line(self, line: str) -> str:
        """Return `line` as the metric compares it: in NFC and, for BLEU, tokenized."""
        return self._metric._preprocess_segment(normalize_nfc(line))

    def extract_segment_statistics(self, hypothesis: str, index: int) -> list[int]:
        """Return the sufficient statistics of `hypothesis` against reference line `index`."""
        return self._metric._compute_segment_statistics(
            self.preprocess_line(hypothesis), self._reference_cache[index]
        )

    def extract_corpus_statistics(self, hypotheses: Sequence[str]) -> np.ndarray:
        """Return the sufficient statistics [N, C] of `hypotheses`, one row per reference line."""
        return np.array(
            [self.extract_segment_statistics(line, index) for index, line in enumerate(hypotheses)]
        )

    def compute_score(self, statistics: list[int]) -> float:
        """Return the score, from 0 to 100, of one segment's or a corpus's summed `statistics`."""
        return self._metric._compute_score_from_stats(statistics).score


def select_tokenizer(language: str | None, reference_sets: ReferenceSets) -> str:
    """Return the name of the BLEU tokenizer for `language`, or else for the references' script.

    With `13a`, a sentence without spaces is one token, and identical text has a BLEU of 0.
    Raises `UserError` if `language` contradicts the script of `reference_sets`.
    """
    if language is not None and not isinstance(language, str):
        raise UserError(f"lang must be a language code or None, got {type(language).__name__}")
    default_script = scripts.get_default_script(language)
    if default_script in _TOKENIZER_BY_SCRIPT:
        return _TOKENIZER_BY_SCRIPT[default_script]
    lines = [normalize_nfc(line) for lines in reference_sets for line in lines]
    code = get_base_language(language) if language and default_script else ""
    # Three-letter codes include placeholders such as "tgt", which imply no script.
    if len(code) != 2 or code in _MULTI_SCRIPT_LANGUAGES:
        script = scripts.detect_unspaced_script(lines)
        return _TOKENIZER_BY_SCRIPT[script] if script else "13a"
    if script := scripts.detect_unspaced_script(lines, min_fraction=0.5):
        raise UserError(
            f"the language is {language!r} (script {default_script}), but the references are in "
            f"script {script}; give their language, or the BLEU tokenizer "
            f"{_TOKENIZER_BY_SCRIPT[script]}"
        )
    return "13a"


def build_bleu_metric(
    reference_sets: ReferenceSets,
    language: str | None,
    tokenizer: str | None = None,
    *,
    effective_order: bool = False,
) -> MetricAdapter:
    """Return BLEU against `reference_sets`, with `tokenizer` or else the default for `language`.

    `effective_order` ignores n-gram orders longer than the hypothesis, for sentence-level BLEU.
    """
    if tokenizer is None:
        tokenizer = select_tokenizer(language, reference_sets)
    if tokenizer not in TOKENIZERS:
        raise make_unknown_name_error("BLEU tokenizer", str(tokenizer), TOKENIZERS)
    logging.getLogger("sacrebleu").setLevel(logging.ERROR)
    try:
        metric = BLEU(tokenize=tokenizer, effective_order=effective_order)
    except RuntimeError as error:
        command = f"pip install 'sacrebleu[{tokenizer.removesuffix('-mecab')}]'"
        raise UserError(f"the BLEU tokenizer {tokenizer} is not installed: {command}") from error
    return MetricAdapter(metric, reference_sets)


def build_chrf_metric(reference_sets: ReferenceSets) -> MetricAdapter:
    """Return chrF against `reference_sets`, with sacreBLEU's default parameters."""
    return MetricAdapter(CHRF(), reference_sets)


def _prepare_references(reference_sets: ReferenceSets) -> list[list[str | None]]:
    """Return `reference_sets` in NFC, with None, sacreBLEU's missing reference, for blank lines.

    As a reference of length 0, a blank line would cancel the brevity penalty of a short
    hypothesis. A segment without any reference keeps one empty line, as sacreBLEU requires.
    """
    prepared = [
        [None if _is_blank(line) else normalize_nfc(line) for line in lines]
        for lines in reference_sets
    ]
    for index, segment_references in enumerate(zip(*prepared, strict=True)):
        if not any(segment_references):
            prepared[0][index] = ""
    return prepared


def _is_blank(line: str) -> bool:
    """Return whether `line` holds only white space and invisible format characters."""
    return all(character.isspace() or unicodedata.category(character) == "Cf" for character in line)


def _is_nfc(lines: Sequence[str]) -> bool:
    return all(unicodedata.is_normalized("NFC", line) for line in lines)
