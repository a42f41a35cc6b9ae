"""Lossless subword tokenization with SentencePiece (Kudo and Richardson 2018).

Every character survives encoding and decoding, even one never seen in training, with two
exceptions: runs of spaces collapse to one (none at the ends), and a literal ▁ becomes a space.
"""

import hashlib
import io
import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import sentencepiece

from nmt_core.errors import UserError
from nmt_core.files import wrap_load_errors
from nmt_core.log import log

PAD, UNK, BOS, EOS = 0, 1, 2, 3
# Control symbols, which no text encodes to: a technique adds them by id. Every vocabulary has
# them, so that any model can serve as a teacher or a starting point for any technique.
TAGS = ("<BT>", "<mask>", "<end-of-segment>", "<delete>")
BT, MASK, DEL = EOS + 1, EOS + 2, EOS + 4
RESERVED_TOKEN_COUNT = 4 + len(TAGS) + 256  # the special ids, the tags, and one id for each byte

MAX_TRAINING_LINE_BYTES = 4192  # SentencePiece's max_sentence_length
_CONTINUATION_BYTE = re.compile("<0x[89AB].>")  # a non-initial byte of a UTF-8 character


class SentencePieceTokenizer:
    """Converts between text and token ids with the serialized SentencePiece `model`."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        special_ids = processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id()
        has_tags = all(processor.is_control(processor[tag]) for tag in TAGS)
        if special_ids != (PAD, UNK, BOS, EOS) or not has_tags:
            raise ValueError(
                f"it lacks the special ids of nmt_core: PAD, UNK, BOS and EOS are {special_ids}, "
                f"expected {(PAD, UNK, BOS, EOS)} and the control symbols {' '.join(TAGS)}"
            )
        self._processor = processor

    @classmethod
    def train(cls, lines: Iterable[str], vocab_size: int, model_type: str = "unigram") -> Self:
        """Train a tokenizer of at most `vocab_size` tokens on `lines`, deterministically.

        `model_type` is "unigram" or "bpe". A small text gives a smaller vocabulary.
        """
        lines = list(lines)
        usable_lines = [line for line in lines if len(line.encode()) <= MAX_TRAINING_LINE_BYTES]
        if not usable_lines:
            raise UserError(
                f"no line of at most {MAX_TRAINING_LINE_BYTES:,} bytes to learn subwords from"
            )
        if skipped_count := len(lines) - len(usable_lines):
            log.warning(
                f"{skipped_count:,} lines over {MAX_TRAINING_LINE_BYTES:,} bytes are not used to "
                "train the tokenizer"
            )
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(usable_lines),
                model_writer=model,
                model_type=model_type,
                # Below the reserved count, SentencePiece's error would not name the minimum.
                vocab_size=max(vocab_size, RESERVED_TOKEN_COUNT),
                hard_vocab_limit=False,
                normalization_rule_name="identity",
                character_coverage=0.9999,
                byte_fallback=True,
                pad_id=PAD,
                unk_id=UNK,
                bos_id=BOS,
                eos_id=EOS,
                control_symbols=list(TAGS),
                num_threads=2,  # fixed, because unigram ids change with it
                minloglevel=2,
            )
        except RuntimeError as error:
            if match := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                raise UserError(
                    f"--vocab-size {vocab_size} is too small: this text needs at least {match[1]}"
                ) from error
            raise UserError(f"cannot learn subwords from this text: {error}") from error
        return cls(model.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the tokenizer in the SentencePiece model file `path`."""
        with wrap_load_errors(path):
            return cls(path.read_bytes())

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `lines`, without BOS or EOS."""
        return self._processor.encode(list(lines), num_threads=-1 if len(lines) > 100 else 1)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without control symbols."""
        return self._processor.decode(list(ids))

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]:
        """Return the token string of each of `ids`. ▁ marks the start of a word."""
        return self._processor.id_to_piece(list(ids))

    def convert_tokens_to_ids(self, tokens: Sequence[str]) -> list[int]:
        """Return the id of each of `tokens`, or UNK."""
        return self._processor.piece_to_id(list(tokens))

    def cut_between_words(self, ids: list[int], max_length: int) -> list[list[int]]:
        """Split `ids` into chunks of at most `max_length`, at word boundaries where possible."""
        chunks = []
        start = 0
        while len(ids) - start > max_length:
            positions = range(start + max_length, start + max_length // 2, -1)
            tokens = self.convert_ids_to_tokens([ids[position] for position in positions])
            candidates = list(zip(positions, tokens, strict=True))
            word_starts = [position for position, token in candidates if token[0] == "▁"]
            character_starts = [
                position for position, token in candidates if not _CONTINUATION_BYTE.match(token)
            ]
            end = (word_starts or character_starts or positions)[0]
            chunks.append(ids[start:end])
            start = end
        return [*chunks, ids[start:]] if ids else []

    def get_tag_id(self, name: str) -> int:
        """Return the id of the control symbol `name`, one of `TAGS`."""
        return EOS + 1 + TAGS.index(name)

    def count_byte_tokens(self, ids: Sequence[int]) -> int:
        """Return how many of `ids` are bytes of characters that the vocabulary lacks."""
        return sum(map(self._processor.is_byte, ids))

    @cached_property
    def piece_frequencies(self) -> dict[str, float]:
        """The estimated relative frequency of each learnt piece, with ▁ written as a space."""
        ids = list(range(RESERVED_TOKEN_COUNT, len(self)))
        scores = [self._processor.get_score(index) for index in ids]
        if all(score.is_integer() for score in scores):  # BPE stores ranks: assume Zipf's law
            weights = [1 / (10 + rank) for rank in range(len(ids))]
        else:  # a unigram model stores log-probabilities
            weights = [math.exp(score) for score in scores]
        total = sum(weights)
        return {
            piece.replace("▁", " "): weight / total
            for piece, weight in zip(self.convert_ids_to_tokens(ids), weights, strict=True)
        }

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the serialized model."""
        return hashlib.sha256(self.model).hexdigest()

    @cached_property
    def suppressed_token_ids(self) -> list[int]:
        """The ids that search must never generate."""
        return [PAD, UNK, BOS, *map(self.get_tag_id, TAGS)]

    @cached_property
    def whitespace_token_ids(self) -> list[int]:
        """The ids that decode to white space only."""
        texts = self._processor.decode([[token_id] for token_id in range(len(self))])
        last_tag_id = self.get_tag_id(TAGS[-1])
        return [
            token_id
            for token_id, text in enumerate(texts)
            if token_id > last_tag_id and not text.strip()
        ]
