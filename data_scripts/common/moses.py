"""The length filter of Moses' clean-corpus-n.perl, on which some published splits depend."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from nmt_core.data.filtering import Row
from nmt_core.errors import UserError


@dataclass(frozen=True)
class MosesLengthFilter:
    """Accept a pair with 1 to `max_length` tokens per side, in a ratio of at most `max_ratio`."""

    languages: tuple[str, str]
    max_length: int
    max_ratio: float

    def __call__(self, row: Row) -> bool:
        shorter, longer = sorted(
            len(_load_tokenizer(language).tokenize(text, escape=False))
            for text, language in zip(row, self.languages, strict=True)
        )
        return shorter >= 1 and longer <= self.max_length and longer <= self.max_ratio * shorter


@cache
def _load_tokenizer(language: str) -> Any:
    try:
        from sacremoses import MosesTokenizer
    except ImportError as error:
        raise UserError("this corpus is split by Moses tokens: pip install sacremoses") from error
    return MosesTokenizer(language)
