"""TMX translation memories: each <tu> holds one segment in any number of languages."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from nmt_core.data.formats.sides import KeyedSegments, LanguagePair, Role, create_language_error
from nmt_core.data.formats.table import warn_once
from nmt_core.data.formats.xml_parsing import (
    LINE_BREAK,
    XML_LANG,
    Element,
    extract_text,
    get_local_name,
    iter_elements,
    replace_native_code,
    resolve_line_breaks,
)
from nmt_core.data.languages import select_language, select_language_pair
from nmt_core.errors import UserError
from nmt_core.files import PathLike

_DETECTION_UNIT_COUNT = 1000
_CODE_ELEMENTS = ("bpt", "ept", "it", "ph", "ut")
# OmegaT writes its placeholders, such as <g2> and <x1/>, as text.
_OMEGAT_TAG = re.compile(r"</?([A-Za-z]+)\d+/?>")

# Most units of a file have the same tags.
_select_tag = lru_cache(maxsize=1024)(select_language)
_select_tags = lru_cache(maxsize=1024)(select_language_pair)


def read_pairs(
    path: PathLike, src_lang: str, tgt_lang: str, encoding: str | None
) -> Iterator[tuple[str, str]]:
    """Yield one pair for each unit. A unit that lacks one of the languages has "" on that side."""
    tag_sets: set[tuple[str, ...]] = set()
    for texts in _iter_units(path, encoding):
        tags = tuple(texts)
        tag_sets.add(tags)
        src_tag, tgt_tag = _select_tags(src_lang, tgt_lang, tags)
        yield texts[src_tag] if src_tag else "", texts[tgt_tag] if tgt_tag else ""
    all_tags = sorted(set().union(*tag_sets))
    selected = select_language_pair(src_lang, tgt_lang, all_tags)
    for language, tag in zip((src_lang, tgt_lang), selected, strict=True):
        if tag is None:
            raise create_language_error(path, [language], all_tags)


def read_texts(
    path: PathLike, role: Role, language: str | None, encoding: str | None
) -> dict[str, KeyedSegments]:
    """Return the side in `language`; without one, the source or the only target, by `role`."""
    if not language:
        src_lang, tgt_lang = detect_languages(path, encoding)
        language = src_lang if role == "src" else tgt_lang
    if not language:
        raise UserError(f"{path} does not have exactly one target language; name the language")
    return {role: _iter_side(path, language, encoding)}


def detect_languages(path: PathLike, encoding: str | None) -> LanguagePair:
    """Return the source language, and the target language if the first units have only one."""
    declared_source = ""
    tags: dict[str, str] = {}  # by lower-case form
    for element in islice(iter_elements(path, encoding, "header", "tu"), _DETECTION_UNIT_COUNT):
        declared_source = declared_source or element.get("srclang", "")
        for variant in element.iterchildren("{*}tuv"):
            if tag := _get_tag(variant):
                tags.setdefault(tag.lower(), tag)
    source = select_language(declared_source, tags.values()) or next(iter(tags.values()), None)
    targets = [tag for tag in tags.values() if tag != source]
    for target in sorted(targets, key=len):  # "de" covers both "de" and "de-DE"
        if all(select_language(target, [other]) for other in targets):
            return source, target
    return source, None


def _iter_side(path: PathLike, language: str, encoding: str | None) -> KeyedSegments:
    """Yield the text in `language` of every unit, but nothing before that language is found."""
    all_tags: set[str] = set()
    is_found = False
    pending_count = 0
    for texts in _iter_units(path, encoding):
        tag = _select_tag(language, tuple(texts))
        is_found = is_found or tag is not None
        if not is_found:
            all_tags.update(texts)
            pending_count += 1
            continue
        for _ in range(pending_count):
            yield None, ""
        pending_count = 0
        yield None, texts[tag] if tag else ""
    if not is_found:
        raise create_language_error(path, [language], all_tags)


def _iter_units(path: PathLike, encoding: str | None) -> Iterator[dict[str, str]]:
    """Yield the texts of each unit by language tag. Of a repeated tag, the last text is used."""
    is_omegat = False
    duplicate_count = 0
    for element in iter_elements(path, encoding, "header", "tu"):
        if element.tag.endswith("header"):
            is_omegat = "omegat" in " ".join(element.values()).lower()
            continue
        texts: dict[str, str] = {}
        for variant in element:
            parts = [extract_text(e, _replace_code) for e in variant if e.tag.endswith("seg")]
            if parts:
                text = " ".join(parts)
                tag = _get_tag(variant)
                if tag in texts:
                    duplicate_count += 1
                texts[tag] = _remove_omegat_tags(text) if is_omegat else text
        yield texts
    if duplicate_count:
        warn_once(f"{path}: skipped {duplicate_count:,} <tuv> whose unit repeats its language")


def _get_tag(variant: Element) -> str:
    return variant.get(XML_LANG) or variant.get("lang", "")  # TMX 1.1 has `lang`


def _replace_code(element: Element) -> str | None:
    if get_local_name(element) in _CODE_ELEMENTS:
        return replace_native_code(element, element.text)
    return None


def _remove_omegat_tags(text: str) -> str:
    return resolve_line_breaks(_OMEGAT_TAG.sub(lambda m: LINE_BREAK if m[1] == "br" else "", text))
