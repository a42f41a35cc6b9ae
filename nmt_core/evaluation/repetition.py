"""The two typical errors of non-autoregressive decoding: repeated tokens and missing tokens.

The measures follow Ran et al. (2020) from memory; we have not checked them against the paper.
"""

from collections import Counter
from typing import NamedTuple

from nmt_core.errors import UserError
from nmt_core.evaluation.inputs import Lines, check_line_count, collect_lines
from nmt_core.evaluation.sacrebleu_adapter import build_bleu_metric

REPETITION_SPAN = 9  # tokens


class Faults(NamedTuple):
    """The fractions of repeated and of missing tokens in a corpus."""

    repeated: float  # hypothesis tokens that equal one of the REPETITION_SPAN tokens before them
    missing: float  # reference tokens that the hypothesis lacks

    def above(self, baseline: "Faults") -> tuple[float | None, ...]:
        """Return Rep and Mis: each fraction's relative increase over `baseline`, in per cent.

        An entry is None if the baseline's fraction is 0.
        """
        return tuple(
            100 * (fraction - baseline_fraction) / baseline_fraction if baseline_fraction else None
            for fraction, baseline_fraction in zip(self, baseline, strict=True)
        )


def faults(hypotheses: Lines, references: Lines, lang: str | None = None) -> Faults:
    """Return the fractions of repeated hypothesis tokens and of missing reference tokens.

    Tokens are those of BLEU.

    Args:
        hypotheses: The detokenized translations, one for each reference line.
        references: One reference for each line.
        lang: The target language. By default the references' script selects the tokenizer.
    """
    hypothesis_lines = collect_lines(hypotheses, "hypotheses")
    reference_lines = collect_lines(references, "references")
    check_line_count(hypothesis_lines, "translations", len(reference_lines))
    if not reference_lines:
        raise UserError("references is empty, expected at least one line")
    metric = build_bleu_metric([reference_lines], lang)

    repeated_count = missing_count = hypothesis_length = reference_length = 0
    for hypothesis, reference in zip(hypothesis_lines, reference_lines, strict=True):
        hypothesis_tokens = metric.preprocess_line(hypothesis).split()
        reference_tokens = metric.preprocess_line(reference).split()
        for position, token in enumerate(hypothesis_tokens):
            if token in hypothesis_tokens[max(0, position - REPETITION_SPAN) : position]:
                repeated_count += 1
        missing_count += (Counter(reference_tokens) - Counter(hypothesis_tokens)).total()
        hypothesis_length += len(hypothesis_tokens)
        reference_length += len(reference_tokens)
    return Faults(
        repeated=repeated_count / max(1, hypothesis_length),
        missing=missing_count / max(1, reference_length),
    )
