"""Word alignments from the attention between subword tokens."""

import codecs
import re
from collections.abc import Sequence

import numpy as np

from nmt_core.data.languages import get_word_separator

Link = tuple[int, int]  # (source word index, target word index), from 0
EOS_TOKEN = "</s>"


def split_words(text: str, language: str) -> list[str]:
    """Return the words of `text` that links count: characters, if `language` has no spaces."""
    return re.findall(r"\S+" if get_word_separator(language) else r"\S", text)


def link_copied_words(text: str, src_lang: str, tgt_lang: str) -> list[Link]:
    """Return the links between `text`, as words of `src_lang`, and its copy in `tgt_lang`."""
    source_words = split_words(text, src_lang)
    source_index_by_character = [index for index, word in enumerate(source_words) for _ in word]
    links = []
    offset = 0
    for target_index, word in enumerate(split_words(text, tgt_lang)):
        links.append((source_index_by_character[offset], target_index))
        offset += len(word)
    return links


def map_tokens_to_words(tokens: Sequence[str], text: str, language: str) -> np.ndarray:
    """Return a matrix [tokens, words] that is True where a token overlaps a word of `text`.

    Words are those of `split_words` for `language`. They are matched with `tokens` by their
    offsets, counted in characters other than white space.
    """
    words = split_words(text, language)
    word_lengths = np.array([len(word.replace("▁", "")) for word in words], int)
    word_ends = word_lengths.cumsum()
    word_starts = word_ends - word_lengths
    membership = np.zeros((len(tokens), len(words)), bool)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offset = 0
    for index, token in enumerate(tokens):
        start = offset
        offset += len(re.findall(r"[^\s▁]", decoder.decode(_convert_token_to_bytes(token))))
        pending_bytes, _ = decoder.getstate()
        end = offset + 1 if pending_bytes else offset  # an incomplete character counts too
        if end > start:
            membership[index] = (word_starts < end) & (word_ends > start)
    return membership


def extract_alignments(
    weights: np.ndarray, source_membership: np.ndarray, target_membership: np.ndarray
) -> list[Link]:
    """Return a link from each target word to the source word that gets most of its attention.

    `weights` [layers, H, T, S] are averaged over layers and heads. `source_membership` [S, words]
    and `target_membership` [T, words] come from `map_tokens_to_words`.
    """
    word_weights = target_membership.T @ weights.mean(axis=(0, 1)) @ source_membership
    return [(int(row.argmax()), index) for index, row in enumerate(word_weights) if row.any()]


def _convert_token_to_bytes(token: str) -> bytes:
    """Return the UTF-8 bytes that `token` stands for. EOS stands for none."""
    if byte_fallback := re.fullmatch("<0x(..)>", token):
        return bytes.fromhex(byte_fallback[1])
    return b"" if token == EOS_TOKEN else token.encode()
