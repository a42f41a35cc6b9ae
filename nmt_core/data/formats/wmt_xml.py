"""WMT's XML test sets, used since 2021: each <doc> holds a <src>, and any <ref> and <hyp>."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from nmt_core.data.formats.sides import (
    KeyedSegments,
    LanguagePair,
    Role,
    create_language_error,
    number_repeated_keys,
    select_sides,
)
from nmt_core.data.formats.xml_parsing import Element, get_local_name, iter_elements
from nmt_core.data.languages import is_same_language, select_language
from nmt_core.errors import UserError
from nmt_core.files import PathLike
from nmt_core.log import log


@dataclass
class _Text:
    """One <src>, <ref> or <hyp> of one document."""

    document_id: str
    label: str
    language: str | None
    segments: list[tuple[tuple[str, str], str]]


def read_pairs(
    path: PathLike, src_lang: str, tgt_lang: str, encoding: str | None
) -> Iterator[tuple[str, str]]:
    """Yield each source segment with its first reference, or "" if it has none."""
    requested = src_lang, tgt_lang
    declared_tags: set[str | None] = set()
    first_label = None
    for document in _iter_documents(path, encoding, "src", "ref"):
        source = next(iter(document["src"]), _Text("", "src", None, []))
        declared_tags.update(text.language for text in (source, *document["ref"]))
        references = sorted(document["ref"], key=lambda text: text.label != first_label)
        for reference in references:
            if order := select_sides((source.language, reference.language), requested):
                first_label = first_label or reference.label
                for texts in _join_segments(source, reference):
                    yield texts[order[0]], texts[order[1]]
                break
        else:
            order = select_sides((source.language, None), requested)
            for _, text in source.segments:
                yield (text, "") if order == (0, 1) else ("", text if order else "")
    if first_label is None:
        if holds_pairs(path, encoding):
            raise create_language_error(path, requested, declared_tags)
        raise UserError(f"{path} has no <src> and <ref> segments in a WMT format")


def read_texts(
    path: PathLike, role: Role, language: str | None, encoding: str | None
) -> dict[str, KeyedSegments]:
    """Return the texts of `role` by system or translator.

    Sources and references change roles if only the other one is in `language`.
    """
    other_role = {"src": "ref", "ref": "src"}.get(role, "")
    documents = list(_iter_documents(path, encoding, role, other_role))
    own_texts = [text for document in documents for text in document[role]]
    other_texts = [text for document in documents for text in document[other_role]]
    texts = _select_texts(own_texts, other_texts, language)
    if not texts and own_texts:
        raise create_language_error(path, [language], (t.language for t in own_texts + other_texts))
    if not texts:
        raise UserError(f"{path} has no <{role}> segments in a WMT format")
    tags = sorted({text.language for text in texts if text.language})
    if not all(is_same_language(tags[0], tag) for tag in tags):
        raise UserError(f"{path} has <{role}> text in {', '.join(tags)}; name one language")
    selected_ids = {text.document_id for text in texts}
    if skipped_ids := {text.document_id for text in own_texts} - selected_ids:
        log.info(f"{path}: skipped {len(skipped_ids):,} documents without {language!r} text")
    segments: dict[str, list[tuple[Hashable | None, str]]] = defaultdict(list)
    for text in texts:
        segments[text.label].extend(text.segments)
    labels = list(segments)[:1] if role == "src" else segments  # there is only one source
    return {label: segments[label] for label in labels}


def holds_pairs(path: PathLike, encoding: str | None) -> bool:
    """Return whether any document has both a source and a reference."""
    return any(
        document.find("{*}src") is not None and document.find("{*}ref") is not None
        for document in iter_elements(path, encoding, "doc")
    )


def detect_languages(path: PathLike, encoding: str | None) -> LanguagePair:
    """Return the source language, and that of the first translations if they have only one."""
    src_lang = None
    for document in iter_elements(path, encoding, "doc"):
        src_lang = src_lang or next(map(_get_language, document.iterchildren("{*}src")), None)
        tags = set(map(_get_language, document.iterchildren("{*}ref", "{*}hyp")))
        if tags:
            tags.discard(None)
            return src_lang, tags.pop() if len(tags) == 1 else None
    return src_lang, None


def _select_texts(
    own_texts: list[_Text], other_texts: list[_Text], language: str | None
) -> list[_Text]:
    """Return the texts that are in `language`, or else those that do not contradict it."""
    if not language:
        return own_texts
    compatible = [text for text in own_texts if is_same_language(language, text.language or "")]
    if any(select_language(language, [text.language or ""]) for text in compatible):
        return compatible
    return [t for t in other_texts if select_language(language, [t.language or ""])] or compatible


def _join_segments(source: _Text, reference: _Text) -> Iterator[tuple[str, str]]:
    """Yield the texts for every key of `source` or `reference`, with "" for a missing one."""
    src_texts, ref_texts = map(number_repeated_keys, (source.segments, reference.segments))
    for key in src_texts | ref_texts:
        yield src_texts.get(key, ""), ref_texts.get(key, "")


def _iter_documents(
    path: PathLike, encoding: str | None, *roles: str
) -> Iterator[dict[str, list[_Text]]]:
    """Yield the texts of each document by role. Test suites have no references, and are skipped."""
    test_suite_count = 0
    for document in iter_elements(path, encoding, "doc"):
        if "testsuite" in document.attrib:
            test_suite_count += 1
            continue
        document_id = document.get("id", "")
        texts: dict[str, list[_Text]] = {role: [] for role in roles}
        for element in document:
            role = get_local_name(element)
            if role not in texts:
                continue
            language = _get_language(element)
            label = element.get("system") or element.get("translator") or role
            if any((text.label, text.language) == (label, language) for text in texts[role]):
                label = f"{label} {len(texts[role]) + 1}"
            segments = _read_segments(element, document_id)
            texts[role].append(_Text(document_id, label, language, segments))
        yield texts
    if test_suite_count:
        log.info(f"{path}: skipped {test_suite_count:,} test-suite documents")


def _read_segments(element: Element, document_id: str) -> list[tuple[tuple[str, str], str]]:
    segments = []
    for number, segment in enumerate(element.iter("{*}seg"), start=1):
        text = "".join(segment.itertext()) if len(segment) else segment.text or ""
        segments.append(((document_id, segment.get("id") or str(number)), text.replace("\n", " ")))
    return segments


def _get_language(element: Element) -> str | None:
    return element.get("lang") or element.get("language")
