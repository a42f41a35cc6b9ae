"""XLIFF 1.2 and 2.x: the bilingual files of translation tools.

Only a unit's own source and target are read, never its suggestions (<alt-trans>, <mtc:match>).
"""

from collections.abc import Iterator
from functools import lru_cache

from nmt_core.data.formats.sides import (
    KeyedSegments,
    LanguagePair,
    Role,
    create_language_error,
    select_sides,
)
from nmt_core.data.formats.xml_parsing import (
    XML_LANG,
    Element,
    extract_text,
    get_local_name,
    iter_elements,
    replace_native_code,
)
from nmt_core.errors import UserError
from nmt_core.files import PathLike

_CODE_ELEMENTS = ("x", "bx", "ex", "bpt", "ept", "it", "ph", "sc", "ec")
# In these states, a target that equals the source is a placeholder for the translation.
_UNTRANSLATED_STATES = ("new", "needs-translation", "initial")

_select_sides = lru_cache(maxsize=1024)(select_sides)


def read_pairs(
    path: PathLike, src_lang: str | None, tgt_lang: str | None, encoding: str | None
) -> Iterator[tuple[str, str]]:
    """Yield one pair for each segment. A side that is untranslated or in another language is ""."""
    requested = src_lang, tgt_lang
    declared_tags: set[str | None] = set()
    is_found, pending_count = False, 0
    for declared, texts in _iter_segments(path, encoding):
        order = _select_sides(declared, requested)
        is_found = is_found or order is not None
        if not is_found:  # a later <file> may have the requested languages
            declared_tags.update(declared)
            pending_count += 1
            continue
        for _ in range(pending_count):
            yield "", ""
        pending_count = 0
        yield (texts[order[0]], texts[order[1]]) if order else ("", "")
    if pending_count:
        raise create_language_error(path, requested, declared_tags)
    if not is_found:
        raise UserError(f"{path} has no XLIFF segments: expected <trans-unit> or <unit> elements")


def read_texts(
    path: PathLike, role: Role, language: str | None, encoding: str | None
) -> dict[str, KeyedSegments]:
    """Return the side in `language`; without one, the source or the target, by `role`."""
    if role == "src":
        return {role: ((None, text) for text, _ in read_pairs(path, language, None, encoding))}
    return {role: ((None, text) for _, text in read_pairs(path, None, language, encoding))}


def detect_languages(path: PathLike, encoding: str | None) -> LanguagePair:
    """Return the source and target languages of the first segment."""
    return next((declared for declared, _ in _iter_segments(path, encoding)), (None, None))


def _iter_segments(
    path: PathLike, encoding: str | None
) -> Iterator[tuple[LanguagePair, tuple[str, str]]]:
    """Yield the declared languages and the texts of each segment."""
    for unit in iter_elements(path, encoding, "trans-unit", "unit"):
        is_version_2 = get_local_name(unit) == "unit"
        for segment in unit.iterchildren("{*}segment") if is_version_2 else [unit]:
            source, target = segment.find("{*}source"), segment.find("{*}target")
            declared = _get_languages(unit, source, target)
            state = segment.get("state") or (None if target is None else target.get("state"))
            is_untranslated = state in _UNTRANSLATED_STATES or unit.get("translate") == "no"
            for src_element, tgt_element in _split_unit(segment, source, target):
                src_text, tgt_text = _extract_side(src_element), _extract_side(tgt_element)
                if is_untranslated and tgt_text == src_text:
                    tgt_text = ""
                yield declared, (src_text, tgt_text)


def _get_languages(unit: Element, source: Element, target: Element) -> LanguagePair:
    """Return the languages of `source` and `target`: their own, or those of the file."""
    src_lang = None if source is None else source.get(XML_LANG)
    tgt_lang = None if target is None else target.get(XML_LANG)
    for ancestor in unit.iterancestors("{*}file", "{*}xliff"):
        src_lang = src_lang or ancestor.get("source-language") or ancestor.get("srcLang")
        tgt_lang = tgt_lang or ancestor.get("target-language") or ancestor.get("trgLang")
    return src_lang, tgt_lang


def _split_unit(unit: Element, source: Element, target: Element) -> list[tuple[Element, Element]]:
    """Return the segments that XLIFF 1.2 marks in <seg-source>, if they cover both sides.

    Otherwise the whole unit is one segment.
    """
    segmented_source = unit.find("{*}seg-source")
    if segmented_source is not None:
        src_marks, tgt_marks = _find_marks(segmented_source), _find_marks(target)
        if src_marks and tgt_marks is not None and tgt_marks.keys() <= src_marks.keys():
            return [(mark, tgt_marks.get(mark_id)) for mark_id, mark in src_marks.items()]
    return [(source, target)]


def _find_marks(side: Element) -> dict[str, Element] | None:
    """Return the segment marks of `side` by id, or None if it has text outside them."""
    if side is None:
        return {}
    marks = {mark.get("mid"): mark for mark in side.iter("{*}mrk") if mark.get("mtype") == "seg"}
    marked_text = "".join(_extract_side(mark) for mark in marks.values())
    return marks if "".join(marked_text.split()) == "".join(_extract_side(side).split()) else None


def _extract_side(side: Element) -> str:
    return "" if side is None else extract_text(side, _replace_code).strip()


def _replace_code(element: Element) -> str | None:
    name = get_local_name(element)
    if name in _CODE_ELEMENTS:
        return replace_native_code(element, _get_native_code(element))
    if name == "cp":  # a control character that XML cannot hold
        return " " if element.get("hex", "").lstrip("0").upper() in ("B", "C") else ""
    if element.get("mtype") == "x-sdl-deleted":  # a tracked deletion in Trados
        return ""
    return None


def _get_native_code(element: Element) -> str | None:
    """Return the original markup that the inline `element` stands for, if the file has it."""
    if data_id := element.get("dataRef"):
        for unit in element.iterancestors("{*}unit"):
            for data in unit.iterfind("{*}originalData/{*}data"):
                if data.get("id") == data_id:
                    return data.text
    return element.text or element.get("equiv-text") or element.get("equiv") or element.get("disp")
