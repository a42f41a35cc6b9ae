"""Validation and Unicode normalization of the arguments of the scoring functions."""

import unicodedata
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

from nmt_core.errors import UserError

Lines = Iterable[str]
References = Lines | Iterable[Lines]  # one reference set, or several


def collect_items(items: Any, name: str, item_type: str) -> list[Any]:
    """Return the ordered iterable `items` as a list.

    Raises `UserError` for anything else, naming the argument `name` and its `item_type`.
    """
    message = f"{name} must be a list or other iterable of {item_type}, got {type(items).__name__}"
    if isinstance(items, str | bytes | Mapping | Set):
        raise UserError(message)
    try:
        iterator = iter(items)
    except TypeError:
        raise UserError(message) from None
    return list(iterator)


def collect_lines(lines: Lines, name: str) -> list[str]:
    """Return `lines` as a list of strings, or raise a `UserError` that names the argument."""
    items = collect_items(lines, name, "lines")
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(f"{name}[{index}] must be a string, got {type(item).__name__}")
    return [str(item) for item in items]  # converts subclasses such as numpy.str_


def collect_reference_sets(references: References) -> list[list[str]]:
    """Return `references` as R lists of N lines. A flat iterable of lines gives R = 1."""
    items = collect_items(references, "references", "lines")
    if not items:
        raise UserError("references is empty, expected at least one line")
    if isinstance(items[0], str) or not isinstance(items[0], Iterable):
        return [collect_lines(items, "references")]
    reference_sets = [
        collect_lines(lines, f"references[{index}]") for index, lines in enumerate(items)
    ]
    line_counts = [len(lines) for lines in reference_sets]
    if len(set(line_counts)) > 1:
        raise UserError(
            f"reference sets differ in length: got {sorted(set(line_counts))} lines, "
            "expected equal counts"
        )
    return reference_sets


def collect_candidate_lists(candidates: Iterable[Lines], reference_count: int) -> list[list[str]]:
    """Return `candidates` as `reference_count` non-empty lists of lines."""
    candidate_lists = []
    for index, item in enumerate(collect_items(candidates, "candidates", "lists of lines")):
        texts = collect_lines(item, f"candidates[{index}]")
        if not texts:
            raise UserError(f"candidates[{index}] is empty, expected at least one candidate")
        candidate_lists.append(texts)
    check_line_count(candidate_lists, "candidate lists", reference_count)
    return candidate_lists


def check_line_count(items: Sized, name: str, reference_count: int) -> None:
    """Raise `UserError` unless `items`, called `name`, has one item per reference line.

    sacreBLEU does not check this, and returns a plausible score for unequal lengths.
    """
    if len(items) != reference_count:
        raise UserError(
            f"got {len(items):,} {name} for {reference_count:,} reference lines, "
            "expected equal counts"
        )


def normalize_nfc(text: str) -> str:
    """Return `text` in Unicode NFC, in which canonically equivalent strings are equal."""
    return unicodedata.normalize("NFC", text)
