"""The sides of a markup file: choosing them by language, and identifying their segments."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal

from nmt_core.data.languages import is_same_language, select_language
from nmt_core.errors import UserError
from nmt_core.files import PathLike

Role = Literal["src", "ref", "hyp"]
LanguagePair = tuple[str | None, str | None]
# (key, text) in file order. The key is (document id, segment id), if the format has them.
KeyedSegments = Iterable[tuple[Hashable | None, str]]


def select_sides(
    declared: Sequence[str | None], requested: Sequence[str | None]
) -> tuple[int, int] | None:
    """Return the indices in `declared` of the two `requested` languages: (0, 1) or (1, 0).

    None in either pair is an unknown language. The sides are swapped only if a language says so.
    The result is None if both orders are a contradiction.
    """
    match_counts = {}
    for order in ((0, 1), (1, 0)):
        sides = [
            (language or "", declared[index] or "")
            for language, index in zip(requested, order, strict=True)
        ]
        if all(is_same_language(language, tag) for language, tag in sides):
            match_counts[order] = sum(bool(select_language(name, [tag])) for name, tag in sides)
    if match_counts.get((1, 0), 0) > match_counts.get((0, 1), 0):
        return 1, 0
    return (0, 1) if (0, 1) in match_counts else None


def create_language_error(
    path: PathLike, requested: Iterable[str | None], declared: Iterable[str | None]
) -> UserError:
    """Return the error for a file that lacks the `requested` languages."""
    expected = " to ".join(repr(language) for language in requested if language)
    available = ", ".join(sorted({tag for tag in declared if tag})) or "undeclared languages"
    return UserError(f"{path} has no {expected} text, only: {available}")


def number_repeated_keys(segments: Sequence[tuple[Any, str]]) -> dict[tuple[Any, ...], str]:
    """Return the texts of `segments` by key. A repeated key gets its occurrence number appended."""
    texts = dict(segments)
    if len(texts) == len(segments):
        return texts
    texts = {}
    counts: Counter[Hashable] = Counter()
    for key, text in segments:
        counts[key] += 1
        texts[key if counts[key] == 1 else (*key, counts[key])] = text
    return texts
