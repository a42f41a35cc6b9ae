"""The text that bypasses the model: indentation, and lines with nothing to translate."""

import re

from nmt_core.data.normalization import INVISIBLE, normalize_text
from nmt_core.data.tokenizer import SentencePieceTokenizer

# In Thai, Chinese, Japanese and Korean, the sentence may follow a URL without a space.
_URL_CHARACTER = r"[^\s\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af\uff00-\uffef]"
_UNTRANSLATABLE = re.compile(
    rf"(?:\b[a-z]{{2,10}}://|\bwww\.|\bmailto:){_URL_CHARACTER}+"
    r"(?:(?<=/)[\u30a0-\u30ff\u4e00-\u9fff]+$)?"  # a URL, such as https://example.org/wiki/東京
    r"|[a-z0-9à-ž._%+-]{1,64}@[a-z0-9à-ž-]{1,63}(?:\.[a-z0-9-]{1,63})+"  # an e-mail address
    r"|\{[a-z0-9_.:]{1,64}\}|%(?:\(\w{1,64}\)|\d\$)?[sdf]\b"  # {name}, %s, %(name)s, %1$s
    r"|\u2139",  # the one emoji that Unicode classifies as a letter
    re.IGNORECASE,
)
_LEADING_WHITESPACE = re.compile(rf"[\s{INVISIBLE}]*")
_LINE_BREAKS = re.compile(r"[\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


def has_translatable_text(line: str) -> bool:
    """Return whether `line` has a letter outside URLs, e-mail addresses and placeholders."""
    return any(map(str.isalpha, _UNTRANSLATABLE.sub(" ", normalize_text(line))))


def is_symbolic_vocabulary(tokenizer: SentencePieceTokenizer) -> bool:
    """Return whether `tokenizer` was learnt mainly from digits or symbols.

    For such a model, which may sort digits or spell out numbers, they are the text to translate.
    """
    frequencies = tokenizer.piece_frequencies.items()
    digit_fraction = sum(
        frequency for token, frequency in frequencies if any(map(str.isdigit, token))
    )
    letter_fraction = sum(
        frequency for token, frequency in frequencies if any(map(str.isalpha, token))
    )
    return digit_fraction > 0.25 or letter_fraction < 0.1


def copy_line(line: str) -> str:
    """Return `line` as one output line. A line of only white space becomes empty."""
    return _LINE_BREAKS.sub(" ", line.rstrip("\r\n")) if line.strip() else ""


def get_indentation(line: str) -> str:
    """Return the leading white space of `line`, without line breaks."""
    match = _LEADING_WHITESPACE.match(line)
    whitespace = _LINE_BREAKS.sub("", match[0]) if match else ""
    return "".join(filter(str.isspace, whitespace))
