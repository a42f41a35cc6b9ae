"""Detection of writing systems that put no spaces between words, by ISO 15924 script code."""

from collections import Counter
from collections.abc import Sequence

import langcodes
import regex

from nmt_core.data.languages import get_base_language

CHINESE, JAPANESE, KOREAN = "Hani", "Jpan", "Kore"
_UNICODE_SCRIPTS = (
    *("Hani", "Hira", "Kana", "Bopo", "Yiii"),  # Chinese characters, kana, Bopomofo, Yi
    *("Thai", "Laoo", "Khmr", "Mymr", "Tibt"),  # Thai, Lao, Khmer, Burmese, Tibetan
    *("Lana", "Tale", "Talu", "Tavt", "Ahom"),  # other scripts of Tai languages
    *("Java", "Bali", "Bugi", "Batk"),  # Javanese, Balinese, Lontara, Batak
)
UNSPACED_SCRIPTS = frozenset((*_UNICODE_SCRIPTS, JAPANESE))
_UNSPACED_CHARACTER = regex.compile(
    "|".join(rf"(?P<{script}>\p{{Script={script}}})" for script in _UNICODE_SCRIPTS)
)
_LETTER = regex.compile(r"[\p{L}\p{M}]")  # many of these scripts write vowels as combining marks

# Low, because a word takes about two Chinese characters but five Latin letters.
MIN_UNSPACED_FRACTION = 0.2
MIN_KANA_FRACTION = 0.1  # of the Chinese characters and kana in Japanese text


def get_default_script(language: str | None) -> str | None:
    """Return the script in which `language` is usually written, or None if it is unknown."""
    code = get_base_language(language) if language else ""
    if code == "und" or not langcodes.tag_is_valid(code):
        return None
    script = langcodes.Language.get(code).maximize().script
    return CHINESE if script in ("Hans", "Hant") else script


def detect_unspaced_script(
    lines: Sequence[str], min_fraction: float = MIN_UNSPACED_FRACTION
) -> str | None:
    """Return the most frequent script without spaces in `lines`.

    Returns None unless more than `min_fraction` of the letters belong to such scripts.
    """
    letter_count = 0
    script_counts: Counter[str] = Counter()
    for character, count in Counter("".join(lines)).items():
        if _LETTER.match(character):
            letter_count += count
            if match := _UNSPACED_CHARACTER.match(character):
                script_counts[str(match.lastgroup)] += count
    if script_counts.total() <= min_fraction * letter_count:
        return None
    kana_count = script_counts.pop("Hira", 0) + script_counts.pop("Kana", 0)
    cjk_count = script_counts.pop(CHINESE, 0) + kana_count
    script_counts[JAPANESE if kana_count > MIN_KANA_FRACTION * cjk_count else CHINESE] = cjk_count
    return script_counts.most_common(1)[0][0]
