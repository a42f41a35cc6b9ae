"""NIST's mteval format: WMT's SGML test sets up to 2020, and IWSLT's XML.

A <srcset>, <refset> or <tstset> holds documents, which hold segments. These files are rarely
well-formed XML (a bare & is common), so Python's tolerant HTML parser reads them.
"""

import html
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from html.entities import html5
from html.parser import HTMLParser

from nmt_core.data.formats.sides import KeyedSegments, LanguagePair, Role, create_language_error
from nmt_core.data.languages import is_same_language
from nmt_core.data.text_io import iter_lines
from nmt_core.errors import UserError
from nmt_core.files import PathLike

SET_ROLES = {"srcset": "src", "refset": "ref", "tstset": "hyp"}

_CDATA_OR_REFERENCE = re.compile(r"<!\[CDATA\[(.*?)\]\]>|&(#\d{1,7};|#[xX][\da-fA-F]{1,6};|\w+;)")


@dataclass
class _Document:
    role: str | None
    language: str | None
    label: str
    id: str
    segments: list[tuple[Hashable | None, str]] = field(default_factory=list)


def read_texts(
    path: PathLike, role: Role, language: str | None, encoding: str | None
) -> dict[str, KeyedSegments]:
    """Return the texts in `language` by system id. `role` chooses between several sets."""
    all_documents = _read_documents(path, encoding)
    if not all_documents:
        raise UserError(f"{path} has no <{role}> segments in a WMT format")
    documents = [d for d in all_documents if is_same_language(language or "", d.language or "")]
    if not documents:
        raise create_language_error(path, [language], (d.language for d in all_documents))
    documents = [document for document in documents if document.role == role] or documents
    # Different system ids are different texts only if they translate the same documents.
    is_one_text = len({(d.label, d.id) for d in documents}) == len({d.id for d in documents})
    texts: dict[str, list[tuple[Hashable | None, str]]] = defaultdict(list)
    for document in documents:
        texts[(documents[0] if is_one_text else document).label].extend(document.segments)
    return dict(texts)


def detect_languages(path: PathLike, encoding: str | None) -> LanguagePair:
    """Return the language of the segments, and None, since the file holds one side."""
    return next((document.language for document in _read_documents(path, encoding)), None), None


def _read_documents(path: PathLike, encoding: str | None) -> list[_Document]:
    parser = _Parser(path)
    parser.feed("\n".join(iter_lines(path, encoding=encoding)))
    parser.close()
    if parser.open_element:
        raise UserError(f"{path} is truncated: expected </{parser.open_element}> before its end")
    return [document for document in parser.documents if document.segments]


class _Parser(HTMLParser):
    """Collects the documents of one file."""

    # The content of <seg> is passed on unparsed, so "a <b> c" keeps its brackets.
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc]
    RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path = path
        self.documents: list[_Document] = []
        self.set_name: str | None = None
        self.set_attributes: dict[str, str | None] = {}
        self.document: _Document | None = None
        self.is_in_document = False
        self.segment_id: str | None = None
        self.segment_text = ""

    @property
    def open_element(self) -> str | None:
        """The name of the innermost element that still needs its end tag."""
        if self.segment_id is not None:
            return "seg"
        return "doc" if self.is_in_document else self.set_name

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(reversed(attrs))  # the first of a repeated attribute counts
        if tag == "seg":
            self.document = self.document or self._start_document({})
            self.segment_id = attributes.get("id") or str(len(self.document.segments) + 1)
            self.segment_text = ""
        elif tag == "doc":
            self.document, self.is_in_document = self._start_document(attributes), True
        elif tag in SET_ROLES:
            self.set_name, self.set_attributes, self.document = tag, attributes, None

    def handle_data(self, data: str) -> None:
        if self.segment_id is not None:
            self.segment_text += data

    def handle_endtag(self, tag: str) -> None:
        if tag == "seg":
            self._end_segment()
        elif tag == "doc":
            self.document, self.is_in_document = None, False
        elif tag in SET_ROLES:
            self.set_name, self.document, self.is_in_document = None, None, False

    def _start_document(self, attributes: dict[str, str | None]) -> _Document:
        attributes = self.set_attributes | attributes
        role = SET_ROLES.get(self.set_name or "")
        tag = attributes.get("srclang" if role == "src" else "trglang")
        language = tag if tag and tag.lower() != "any" else None
        label = attributes.get("sysid") or attributes.get("refid") or ""
        self.documents.append(_Document(role, language, label, attributes.get("docid") or ""))
        return self.documents[-1]

    def _end_segment(self) -> None:
        if self.document is None or self.segment_id is None:
            raise UserError(f"{self.path}, line {self.getpos()[0]}: </seg> has no matching <seg>")
        text = self.segment_text
        if "<" in text and re.search(r"<seg[\s>]", text, re.IGNORECASE):
            location = f"segment {self.segment_id} of document {self.document.id}"
            raise UserError(f"{self.path}: {location} has no </seg>")
        text = _CDATA_OR_REFERENCE.sub(_decode_reference, text).replace("\n", " ").strip()
        self.document.segments.append(((self.document.id, self.segment_id), text))
        self.segment_id = None


def _decode_reference(match: re.Match[str]) -> str:
    """Decode only complete references: `html.unescape` alone would change "a=1&copy=2"."""
    content, reference = match.groups()
    if reference is None:
        return content
    return html.unescape(match[0]) if reference[0] == "#" or reference in html5 else match[0]
