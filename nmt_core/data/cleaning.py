"""Dropping unusable sentence pairs, and counting them by reason."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sized

from nmt_core.data.documents import DOCUMENT_BOUNDARY
from nmt_core.data.formats import Pair
from nmt_core.settings.training import DataSettings

MAX_TOKEN_CHARACTERS = 16  # SentencePiece's max_sentencepiece_length


def clean_pairs(
    pairs: Iterable[Pair], max_length: int, drop_counts: Counter[str], documents: bool = False
) -> Iterator[Pair]:
    """Yield the stripped `pairs`, except those that are empty or cannot fit `max_length` tokens.

    `drop_counts` is updated in place. With `documents`, each run of blank rows between two pairs
    becomes one `DOCUMENT_BOUNDARY`.
    """
    has_output = False
    boundary_pending = False
    for source, target in pairs:
        source, target = source.strip(), target.strip()
        if documents and (source, target) == DOCUMENT_BOUNDARY:
            boundary_pending = has_output
        elif not source or not target:
            drop_counts["empty"] += 1
        elif max(len(source), len(target)) > max_length * MAX_TOKEN_CHARACTERS:
            drop_counts["too long"] += 1
        else:
            if boundary_pending:
                yield DOCUMENT_BOUNDARY
            has_output = True
            boundary_pending = False
            yield source, target


def get_length_rejection_reason(source: Sized, target: Sized, settings: DataSettings) -> str | None:
    """Return why the ids `source` and `target` violate the limits in `settings`, or None."""
    shorter, longer = sorted((len(source), len(target)))
    if shorter == 0:
        return "empty"
    if longer > settings.max_length:
        return "too long"
    return "length ratio" if longer > settings.max_ratio * shorter else None


def describe_drop_counts(drop_counts: Counter[str]) -> str:
    """Format `drop_counts` as "2 empty, 1 too long", or "none"."""
    return (
        ", ".join(f"{count:,} {reason}" for reason, count in sorted(drop_counts.items())) or "none"
    )
