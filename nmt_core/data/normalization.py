"""Source normalization: text that looks the same is encoded as the same token ids.

Targets are never normalized, so a model writes the characters of its training targets.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from nmt_core.data.languages import get_base_language
from nmt_core.data.tokenizer import SentencePieceTokenizer

# The soft hyphen, zero-width characters, direction marks and the byte order mark.
INVISIBLE = r"\xad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff"
ZWSP, ZWNJ, ZWJ = "\u200b", "\u200c", "\u200d"

# A run of invisible characters, white space other than U+0020, or a look-alike of "-".
_IRREGULAR = rf"(?P<invisible>[{INVISIBLE}]+)|(?P<space>[^\S ])|(?P<hyphen>[\u2010\u2011])"
_IRREGULAR_PATTERN = re.compile(_IRREGULAR)
# Arabic to Sinhala, Tibetan, Myanmar, Khmer and Mongolian: a joiner selects a letter's shape.
_SHAPED_SCRIPT = re.compile(r"[\u0620-\u0dff\u0f00-\u109f\u1780-\u18af\ufb50-\ufdff\ufe70-\ufefc]")
# Thai, Lao, Tibetan, Myanmar and Khmer: the zero-width space is the word separator.
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff]")
_EMOJI = re.compile(r"[\u2194\u2195\u2600-\u27bf\u2b00-\u2bff\ufe0f\U0001f000-\U0001faff]")
_MONGOLIAN_SUFFIX = re.compile(r"\u202f[\u1820-\u18aa]")
_DIACRITIC = re.compile(r"[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")  # also Hangul and kana
_CONTEXT_LENGTH = 16  # characters searched on each side of a joiner
_FRENCH_PUNCTUATION = (" ?", " !", " :", " ;", " »", "« ")
_LETTER = r"[^\W\d]"
_LONG_MARK_RUN = re.compile(r"([^\w\s]{128})")

# A character in this fraction of all tokens was common in training. Stray characters are far
# below it: the no-break space has about 0.0001 in the bundled vocabulary.
MIN_PIECE_FREQUENCY = 0.001


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with ASCII spaces and hyphens and no stray invisible characters.

    Joiners that carry meaning, as in Persian, Indic scripts and emoji sequences, are kept.
    """
    if text.isascii() and text.isprintable():
        return text
    return normalize_unicode(_IRREGULAR_PATTERN.sub(_replace_irregular, normalize_unicode(text)))


def normalize_unicode(text: str, form: Literal["NFC", "NFD"] = "NFC") -> str:
    """Return `text` in the Unicode normalization form `form`, in time linear in its length."""
    if len(text) < 1000:
        return unicodedata.normalize(form, text)
    # Sorting a run of combining marks takes quadratic time. No language has such long runs.
    return "".join(unicodedata.normalize(form, part) for part in _LONG_MARK_RUN.split(text))


def _replace_irregular(match: re.Match[str]) -> str:
    """Return the replacement for one match of `_IRREGULAR`, or the match if no group is set."""
    text, start, end = match.string, match.start(), match.end()
    if match["space"]:
        return match[0] if _MONGOLIAN_SUFFIX.match(text, start) else " "
    if match["hyphen"]:
        return "-"
    if match["invisible"]:
        before = _find_base_character(reversed(text[max(0, start - _CONTEXT_LENGTH) : start]))
        after = _find_base_character(text[end : end + _CONTEXT_LENGTH])
        return _select_joiners(match[0], before, after)
    return match[0]


def _find_base_character(characters: Iterable[str]) -> str:
    """Return the first of `characters` that is no combining mark or invisible; else ""."""
    for character in characters:
        if not unicodedata.combining(character) and unicodedata.category(character) != "Cf":
            return character
    return ""


def _select_joiners(run: str, before: str, after: str) -> str:
    """Return the characters of `run` that carry meaning between `before` and `after`."""
    meaningful = set()
    if _SHAPED_SCRIPT.match(before):
        meaningful |= {ZWNJ, ZWJ}
    if _SHAPED_SCRIPT.match(after) or (_EMOJI.match(before) and _EMOJI.match(after)):
        meaningful.add(ZWJ)
    if _UNSPACED_SCRIPT.match(before) and _UNSPACED_SCRIPT.match(after):
        meaningful.add(ZWSP)
    return "".join(character for character in dict.fromkeys(run) if character in meaningful)


class VocabularyNormalizer:
    """`normalize_text` for a vocabulary that may have been learnt from unnormalized sources.

    A model translates best the spelling that it was trained on, and its vocabulary shows which
    that was. For a vocabulary of clean text, the result equals that of `normalize_text`.
    """

    def __init__(self, subwords: SentencePieceTokenizer, src_lang: str, tgt_lang: str) -> None:
        self.tokenizer = subwords
        frequencies = subwords.piece_frequencies
        self.has_other_form = any(
            _DIACRITIC.search(piece) or not unicodedata.is_normalized("NFC", piece)
            for piece in frequencies
        )

        # An irregular character that was common in training is kept next to punctuation and
        # digits, as in French "Quoi\xa0?". Between letters, only if it was common there too.
        is_french = get_base_language(src_lang) == "fr"
        characters = _find_trained_characters(frequencies, src_lang, tgt_lang)
        kept = []
        for character in characters:
            # French punctuation alone makes the no-break space a frequent piece.
            if frequencies.get(character, 0) >= (0.15 if is_french else MIN_PIECE_FREQUENCY):
                kept.append(character)
            else:
                kept.append(f"(?<!{_LETTER}){character}|{character}(?!{_LETTER})")
        self.pattern = re.compile("|".join([*kept, _IRREGULAR]))

        # If the vocabulary has "\xa0?" and lacks " ?", the second is rewritten as the first.
        trained_spellings = [
            piece for piece in frequencies if not set(piece).isdisjoint(characters)
        ]
        for character in filter(str.isspace, characters if is_french else []):
            if characters[character] >= MIN_PIECE_FREQUENCY:
                trained_spellings += [mark.replace(" ", character) for mark in _FRENCH_PUNCTUATION]
        self.spellings: dict[str, str] = {}
        for spelling in trained_spellings:  # the most frequent first
            normalized = normalize_text(spelling)
            if (
                normalized != spelling
                and " " in normalized
                and normalized.strip()
                and normalized not in frequencies
            ):
                self.spellings.setdefault(normalized, spelling)
        self.spelling_pattern = re.compile("|".join(_escape_longest_first(self.spellings)))

    def __call__(self, text: str) -> str:
        """Return `text` normalized to the spelling that the vocabulary represents best."""
        text = self.pattern.sub(_replace_irregular, text)
        if self.spellings:
            text = self.spelling_pattern.sub(lambda match: self.spellings[match[0]], text)
        composed = normalize_unicode(text)
        if not self.has_other_form or text.isascii():
            return composed
        return min([text, composed, normalize_unicode(text, "NFD")], key=self._count_tokens)

    def _count_tokens(self, text: str) -> tuple[int, int]:
        """Return the number of byte-fallback tokens in `text`, and the number of all tokens."""
        (ids,) = self.tokenizer.encode([text])
        return self.tokenizer.count_byte_tokens(ids), len(ids)


def _find_trained_characters(
    frequencies: Mapping[str, float], src_lang: str, tgt_lang: str
) -> dict[str, float]:
    """Return the irregular characters that were common in sources, with their frequencies."""
    source_is_french = get_base_language(src_lang) == "fr"
    if get_base_language(tgt_lang) == "fr" and not source_is_french:
        return {}  # the vocabulary is shared, and its no-break spaces come from the targets
    totals: dict[str, float] = defaultdict(float)
    for piece, frequency in frequencies.items():
        for character in filter(_IRREGULAR_PATTERN.match, piece):
            totals[character] += frequency
    return {
        character: total
        for character, total in totals.items()
        if total >= MIN_PIECE_FREQUENCY or (source_is_french and character in "\xa0\u202f")
    }


def _escape_longest_first(pieces: Iterable[str]) -> list[str]:
    return [re.escape(piece) for piece in sorted(pieces, key=len, reverse=True)]
