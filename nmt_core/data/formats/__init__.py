"""The one reader behind every option that takes text. `docs/data.md` describes the formats."""

from nmt_core.data.formats.reader import (
    Pair,
    TextFile,
    detect_language_pair,
    read_evaluation,
    read_pairs,
    read_segments,
    read_texts,
)
from nmt_core.data.formats.sides import Role

__all__ = [
    "Pair",
    "Role",
    "TextFile",
    "detect_language_pair",
    "read_evaluation",
    "read_pairs",
    "read_segments",
    "read_texts",
]
