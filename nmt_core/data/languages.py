"""Languages as users write them: BCP 47 tags, ISO 639 codes, and names in any language.

`langcodes` and its name tables are imported on first use, so commands that only meet two-letter
codes start without them.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nmt_core.files import PathLike

if TYPE_CHECKING:
    from langcodes import Language


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Country codes that are commonly written for the language.
_COUNTRY_CODES = {"jp": "ja", "cn": "zh"}
# Values that state that the language is unknown. WMT's SGML has srclang="any".
_UNDETERMINED = _split_words("und any mul *all*") | {""}
# Valid codes that are more often an ordinary word or abbreviation in a heading or a file name.
_AMBIGUOUS_CODES = _split_words(
    "aa ab am an as be bi id in mt my no or so to "
    "als ann arg arm bak bal bis cat div fat fry fur hat her ice kde lag lin lit mac may mic nob "
    "ori pan per pcm rum run sag sat seh sin sms spy sun tok ton"
)
# Ordinary words that are the name of a language in some other language.
_AMBIGUOUS_NAMES = _split_words("angle fries iron island korn mahl male malt mono pools wale")
# Suffixes that may follow the language in a file name, as in train.de.tok.gz.
_TRAILING_SUFFIXES = _split_words("gz xz bz2 txt sgm sgml xml tok detok bpe spm lc tc clean")
# Two-letter suffixes that name a file type.
_FILE_TYPE_SUFFIXES = _split_words("md py in db js")
# Words that accompany the language in a column heading.
_HEADING_WORDS = _split_words(
    "text texts sentence sentences segment string phrase content source src target tgt trg "
    "translation translated original reference ref input output lang language version "
    "satz quelle ziel quelltext zieltext übersetzung texte traduction texto traducción"
)
# Common locales whose region is also a language code: pt-br is not Portuguese to Breton.
_COMMON_LOCALES = _split_words(
    "de-ch en-ca en-in en-za es-ar fr-be fr-ca fr-ch ja-jp ko-kr nl-be pt-br sv-se zh-cn zh-tw"
)
_CODE = re.compile(r"([A-Za-z]{2,3})((?:[-_](?:[A-Za-z]{4}|[A-Za-z]{2}|\d{3})){0,2})")


@lru_cache(maxsize=4096)
def parse_language(name: str) -> str | None:
    """Return the BCP 47 tag for `name`, or None if it is neither a language code nor a name.

    "deu", "Deutsch" and "ドイツ語" give "de"; "English (US)" and "en_us" give "en-US".
    """
    name = unicodedata.normalize("NFKC", name).strip()
    return _parse_code(name) or _parse_name(name)


def parse_column_language(heading: str, expected: Iterable[str | None] = ()) -> str | None:
    """Return the tag of the language in a column heading such as "text_de", or None.

    A code that is also an ordinary word ("id", "No", "cat") counts only if its language is one
    of `expected`.
    """
    words = re.findall(r"[^\s_\-.:/,()\[\]（）]+", heading)
    words = [word for word in words if word.casefold() not in _HEADING_WORDS]
    if not words or len(words) > 5 or heading.rstrip().endswith(".") or _is_language_pair(words):
        return None
    if len(words) == 1 and len(words[0]) <= 3 and words[0].isascii():
        tag = parse_language(words[0].lower())
        is_ambiguous = words[0].istitle() or words[0].lower() in _AMBIGUOUS_CODES
        if tag and is_ambiguous and not any(select_language(e or "", [tag]) for e in expected):
            return None
        return tag
    return _parse_code("-".join(words)) or parse_language(" ".join(words))


def parse_file_language(path: PathLike) -> str | None:
    """Return the language in the name of `path`, as in train.de, a.en-US.gz or train_de.txt.

    A name with two languages and no final one, such as train.de-en.txt, gives None.
    """
    stem, *suffixes = Path(path).name.split(".")
    while suffixes and suffixes[-1].lower() in _TRAILING_SUFFIXES:
        suffixes.pop()
    if not suffixes:
        return _parse_file_label(stem)
    suffix = suffixes[-1].lower()
    if re.fullmatch("[a-z]{2}", suffix):  # includes made-up codes, such as xx
        return None if suffix in _FILE_TYPE_SUFFIXES else get_base_language(suffix)
    return _parse_file_label(suffixes[-1])


def parse_hypothesis_language(path: PathLike) -> str | None:
    """Return the language in the name of the system output `path`.

    Here "mt", as in out.mt, means machine translation and not Maltese.
    """
    language = parse_file_language(path)
    return None if language == "mt" else language


def get_base_language(code: str) -> str:
    """Return `code` without script or region: zh-CN, zho_Hans and Chinese all give zh."""
    base = re.split("[-_]", code.strip().lower())[0]
    if len(base) > 2 or not base.isascii():
        base = (parse_language(base) or base).split("-")[0]
    return "zh" if base == "yue" else _COUNTRY_CODES.get(base, base)


def get_word_separator(code: str) -> str:
    """Return the text between two sentences in language `code`: none in Japanese and Chinese."""
    return "" if get_base_language(code) in ("ja", "zh", "lzh", "wuu") else " "


def is_same_language(first: str, second: str) -> bool:
    """Return whether the tags `first` and `second` do not contradict each other.

    "en" agrees with "en-US", but "en-GB" does not. A made-up tag, such as "src", contradicts only
    another made-up tag; use `select_language` to test for a positive match.
    """
    if first == second or first.lower() in _UNDETERMINED or second.lower() in _UNDETERMINED:
        return True
    if (_get_language(first) is None) != (_get_language(second) is None):
        return True
    return _compute_distance(first, second) is not None


def select_language(requested: str, available: Iterable[str]) -> str | None:
    """Return the element of `available` that best matches `requested`, or None.

    "en" accepts "en-US" and the reverse, but a region or script never accepts a different one.
    The first of equally good matches is returned.
    """
    distances = {
        tag: distance
        for tag in available
        if (distance := _compute_distance(requested, tag)) is not None
    }
    return min(distances, key=distances.__getitem__, default=None)


def select_language_pair(
    src_lang: str, tgt_lang: str, available: Sequence[str]
) -> tuple[str | None, str | None]:
    """Return the elements of `available` for `src_lang` and `tgt_lang`, never the same one twice.

    From "en" to "en-GB", the tag "en-GB" matches both, and goes to the closer match.
    """
    source, target = select_language(src_lang, available), select_language(tgt_lang, available)
    if source is None or source != target:
        return source, target
    remaining = [tag for tag in available if tag != source]
    if (_compute_distance(src_lang, source) or 0) <= (_compute_distance(tgt_lang, source) or 0):
        return source, select_language(tgt_lang, remaining)
    return select_language(src_lang, remaining), target


@lru_cache(maxsize=4096)
def _compute_distance(requested: str, available: str) -> int | None:
    """Return 0 for equal tags, more for a looser match, and None if they do not match."""
    if requested.lower() == available.lower():
        return 0
    first, second = _get_language(requested), _get_language(available)
    if first is None or second is None:  # a made-up or rare code matches only its own variants
        shorter, longer = sorted((requested.lower(), available.lower()), key=len)
        return 1 if longer.startswith((f"{shorter}-", f"{shorter}_")) else None
    distance = 1
    if first.language != second.language:
        from langcodes.data_dicts import MACROLANGUAGES

        # A macrolanguage includes its members: "no" and "nb", or "zh" and "yue".
        if first.language != MACROLANGUAGES.get(second.language or "") and (
            second.language != MACROLANGUAGES.get(first.language or "")
        ):
            return None
        distance += 4
    for subtags in ((first.script, second.script), (first.territory, second.territory)):
        if all(subtags) and subtags[0] != subtags[1]:
            return None
    if first.maximize().script != second.maximize().script:  # zh-TW implies Hant, zh Hans
        is_explicit = [tag.script or tag.territory for tag in (first, second)]
        if all(is_explicit) and first.language == "zh":
            return None
        distance += 2
    return distance + (first.territory != second.territory)


@lru_cache(maxsize=4096)
def _get_language(tag: str) -> "Language | None":
    """Parse a value that is known to be a language tag, so in any case and with any variant."""
    from langcodes import Language

    parsed = parse_language(tag) or parse_language(tag.lower())
    subtags = re.split("[-_]", tag.lower())
    while parsed is None and len(subtags) > 1:  # de-DE-1996 is read as de-DE
        subtags.pop()
        parsed = _parse_code("-".join(subtags))
    return Language.get(parsed) if parsed else None


def _parse_code(code: str) -> str | None:
    """Return the standard form of a code with an optional script and region, or None."""
    match = _CODE.fullmatch(code)
    if not match or (code.istitle() and not match[2]):  # "No" and "Die" are words
        return None
    from langcodes import Language, LanguageTagError

    base = match[1].lower()
    try:
        language = Language.get(_COUNTRY_CODES.get(base, base) + match[2])
    except LanguageTagError:
        return None
    if not language.is_valid():
        return None
    # Most three-letter strings are the code of some language: "src" is Logudorese Sardinian.
    if base == "src" or not (language.script or _is_common_language(language)):
        return None
    return language.prefer_macrolanguage().to_tag()


def _is_common_language(language: "Language") -> bool:
    """Return whether `language` has a two-letter code or a locale in Unicode's CLDR."""
    from language_data.util import data_filename

    code = language.prefer_macrolanguage().language or ""
    if len(code) == 2:
        return True
    return code not in _UNDETERMINED and Path(data_filename(f"trie/{code}")).is_dir()


def _parse_name(name: str) -> str | None:
    """Return the tag for a language name that may be followed by a region or a script."""
    words = re.findall(r"[^\s_\-,()]+", name)
    if len(words) > 5:
        return None
    for word_count in range(len(words), 0, -1):
        language_name = " ".join(words[:word_count])
        if language_name.isascii() and len(language_name) < 4:
            continue
        if language_name.lower() in _AMBIGUOUS_NAMES:
            continue
        code = _look_up_name("language", language_name)
        tag = _parse_code(code) if code else None
        if tag:
            return _add_qualifier(tag, words[word_count:])
    return None


def _add_qualifier(tag: str, words: Sequence[str]) -> str | None:
    """Return `tag` with the region or script that `words` name, or None if they name neither."""
    if not words:
        return tag
    code = _parse_code("-".join(words))
    if code and code.split("-")[0] == tag:  # German (DE), English (en-US)
        return code
    qualifier = " ".join(words)
    if len(qualifier) == 2 and qualifier.isascii():
        subtag = qualifier if qualifier.isupper() else None
    else:
        subtag = _look_up_name("territory", qualifier) or _look_up_name("script", qualifier)
    return _parse_code(f"{tag}-{subtag}") if subtag else None


def _look_up_name(category: str, name: str) -> str | None:
    """Return the code of a language, script or territory whose name is exactly `name`.

    `langcodes.find` also accepts a prefix, so it reads "German is hard" as German.
    """
    from language_data.names import normalize_name

    codes = _load_name_table(category).get(normalize_name(name))
    return codes[0].decode() if codes else None


@cache
def _load_name_table(category: str) -> Any:
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/und/name_to_{category}.marisa"))


def _is_language_pair(words: Sequence[str]) -> bool:
    """Return whether `words` are two languages (en, de) and not one with its region (en, US)."""
    if len(words) != 2 or any(len(word) > 3 for word in words):
        return False
    first, second = (word.lower() for word in words)
    if first == second or f"{first}-{second}" in _COMMON_LOCALES:
        return False
    if words[0].islower() and words[1].isupper():
        return False
    return parse_language(second) is not None


def _parse_file_label(label: str) -> str | None:
    """Return the only language in one dot-separated part of a file name, if it comes last."""
    words = re.split(r"[-_ ]+", label)
    for word_count in (3, 2, 1):
        prefix, last_words = words[:-word_count], words[-word_count:]
        if len(words) < word_count or _is_language_pair(last_words):
            continue
        if word_count > 1:
            tag = _parse_code("-".join(last_words))
        else:
            tag = _parse_file_word(last_words[0])
        if tag:
            has_direction = any(word == "from" or _parse_file_word(word) for word in prefix)
            return None if has_direction else tag
    return None


def _parse_file_word(word: str) -> str | None:
    return None if word.lower() in _AMBIGUOUS_CODES else parse_language(word.lower())
