"""A translator's input: validating lines, reading them in chunks and encoding them as ids."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

from nmt_core.data.sentence_splitter import split_sentences
from nmt_core.data.text_io import zip_aligned
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.errors import UserError
from nmt_core.inference.engines import SourceSentence
from nmt_core.inference.scoring import IdPair
from nmt_core.models.serialization import TextConfig
from nmt_core.settings.search import MAX_LINE_CHARACTERS, MAX_SCORED_TOKENS

READ_AHEAD_BATCHES = 32
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class InputLine(NamedTuple):
    """One line of a translator's input."""

    number: int  # from 1
    source: str
    translation: str = ""  # the given translation, in forced decoding


def iter_line_chunks(
    lines: Iterable[str],
    translations: Iterable[str] | None,
    batch_size: int,
    batches_per_chunk: int = READ_AHEAD_BATCHES,
    first_line: int = 1,
) -> Iterator[tuple[InputLine, ...]]:
    """Yield the validated `lines` and any `translations`, numbered from `first_line`, in chunks.

    A chunk has `batches_per_chunk` × `batch_size` lines. With `batch_size=1` it has one line, so
    that an interactive user gets each result before the next line is read.
    """
    lines = _validate_lines(lines, "the input", first_line)
    rows: Iterable[Any]
    if translations is None:
        rows = ((line, "") for line in lines)
    else:
        translations = _validate_lines(translations, "the given text", first_line)
        rows = zip_aligned([("the input", lines), ("the given text", translations)])
    input_lines = (InputLine(number, *row) for number, row in enumerate(rows, start=first_line))
    chunk_size = 1 if batch_size == 1 else batches_per_chunk * batch_size
    yield from batched(input_lines, chunk_size)


def encode_pair(line: InputLine, tokenizer: SentencePieceTokenizer) -> IdPair:
    """Return the ids of the source and the translation of `line`, each as one sentence."""
    source_ids, target_ids = tokenizer.encode([line.source.strip(), line.translation.strip()])
    token_count = max(len(source_ids), len(target_ids))
    if token_count > MAX_SCORED_TOKENS:
        raise UserError(
            f"line {line.number} has {token_count:,} tokens, expected at most "
            f"{MAX_SCORED_TOKENS:,} tokens for scoring, attention or segments"
        )
    return source_ids, target_ids


def encode_sentences(
    line: InputLine, text: TextConfig, split: bool, warn: Callable[[str], None]
) -> list[SourceSentence]:
    """Return the parts of the source of `line` that are searched separately.

    These are its sentences if `split`, and otherwise the whole line. One that is longer than
    `text.max_input_length` is divided between words, and reported to `warn`.
    """
    sentences = split_sentences(line.source, text.src_lang) if split else [line.source.strip()]
    max_length = text.max_input_length
    id_lists = []
    for ids in text.tokenizer.encode(sentences):
        if len(ids) > max_length:
            warn(
                f"line {line.number}: a sentence of {len(ids):,} tokens exceeds the model's "
                f"maximum input length ({max_length}), so it is translated in parts"
            )
        id_lists += text.tokenizer.cut_between_words(ids, max_length)
    return [SourceSentence(ids, line.number, index) for index, ids in enumerate(id_lists)]


def _validate_lines(lines: Iterable[str], name: str, first_line: int) -> Iterator[str]:
    """Yield `lines`, raising `UserError` unless they are valid strings within the length limit."""
    if isinstance(lines, str):
        raise UserError(
            f"{name} is str, expected a list of lines; for one line, call translator(line)"
        )
    if isinstance(lines, bytes | Mapping) or not isinstance(lines, Iterable):
        raise UserError(f"{name} is {type(lines).__name__}, expected an iterable of str")
    for number, line in enumerate(lines, start=first_line):
        if not isinstance(line, str):
            raise UserError(f"line {number} of {name} is {type(line).__name__}, expected str")
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"line {number} of {name} has {len(line):,} characters, "
                f"expected at most {MAX_LINE_CHARACTERS:,}"
            )
        if _SURROGATE.search(line):
            raise UserError(f"line {number} of {name} has a lone surrogate, expected valid Unicode")
        yield line
