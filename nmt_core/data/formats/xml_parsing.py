"""What the XML formats share: streaming the elements of a file, and the text of a segment."""

import re
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

from nmt_core.data.text_io import iter_lines, open_input
from nmt_core.errors import UserError
from nmt_core.files import PathLike

Element = Any  # lxml has no type annotations

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# Stands for a line-break element while a segment is assembled. XML text cannot contain it.
LINE_BREAK = "\0"

_CHUNK_SIZE = 1 << 15
_LINE_BREAK_TYPES = ("lb", "pb", "xlf:lb", "xlf:pb", "x-br", "x-html-br", "x-tab")
# Native code that separates words: HTML, Word, RTF, an escape sequence, or only white space.
_SEPARATING_CODE = re.compile(
    r"</?(w:)?(br|p|li|td|div|tab)\b|&nbsp;|^\s+$|^\\[nrt]$|\\(line|par|tab)\b", re.IGNORECASE
)
_UNSPACED = r"\s\0\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # white space, Chinese and Japanese
_BREAK_BETWEEN_WORDS = re.compile(rf"(?<=[^{_UNSPACED}])\0+(?=[^{_UNSPACED}])")


def iter_elements(path: PathLike, encoding: str | None, *names: str) -> Iterator[Element]:
    """Yield each complete element called one of `names`, in any namespace.

    An element is discarded after use, so memory does not grow with the file. libxml2 refuses
    entities that expand excessively, and external entities are never loaded.
    """
    parser = _create_parser(encoding, tag=[f"{{*}}{name}" for name in names])
    try:
        for chunk in _iter_chunks(path, encoding):
            parser.feed(chunk)
            element = None
            for _, element in parser.read_events():
                yield element
            if element is not None:
                _discard_preceding(element)
        parser.close()
    except SyntaxError as error:  # the base class of lxml's XMLSyntaxError
        cause = " ".join(str(error.msg).split())
        # A file that wrongly declares UTF-16 fails on line 1 with an unrelated message.
        may_be_encoding = "encoding" in cause.lower() or error.lineno == 1
        hint = (
            "; if its encoding is not the declared one, give --encoding" if may_be_encoding else ""
        )
        raise UserError(f"{path} is not well-formed XML: {cause}{hint}") from error
    for _, element in parser.read_events():
        yield element


def read_root_name(path: PathLike, encoding: str | None) -> str:
    """Return the name of the root element, or "" if there is none. Syntax is not checked."""
    parser = _create_parser(encoding, events=["start"], recover=True)
    for chunk in _iter_chunks(path, encoding, chunk_size=512):
        parser.feed(chunk)
        for _, element in parser.read_events():
            return get_local_name(element).lower()
    return ""


def get_local_name(element: Element) -> str:
    """Return the name of `element` without its namespace."""
    return element.tag.rpartition("}")[2]


def extract_text(segment: Element, replace_code: Callable[[Element], str | None]) -> str:
    """Return the text of `segment` on one line.

    `replace_code` returns the replacement for an inline element that is a formatting code, and
    None for one whose content is text.
    """
    text = _join_inline(segment, replace_code) if len(segment) else segment.text or ""
    if LINE_BREAK in text:
        text = resolve_line_breaks(text)
    return re.sub(r"(?<!\s)\s*\n\s*", " ", text) if "\n" in text else text


def resolve_line_breaks(text: str) -> str:
    """Replace each `LINE_BREAK` in `text` with a space where two words would otherwise join."""
    return _BREAK_BETWEEN_WORDS.sub(" ", text).replace(LINE_BREAK, "")


def replace_native_code(element: Element, native_code: str | None) -> str:
    """Return `LINE_BREAK` if the inline `element` or its `native_code` separates words, else ""."""
    if any(element.get(name) in _LINE_BREAK_TYPES for name in ("type", "ctype", "subType")):
        return LINE_BREAK
    return LINE_BREAK if _SEPARATING_CODE.search(native_code or "") else ""


def _join_inline(element: Element, replace_code: Callable[[Element], str | None]) -> str:
    parts = [element.text or ""]
    for child in element:
        replacement = LINE_BREAK if get_local_name(child) == "br" else replace_code(child)
        parts.append(_join_inline(child, replace_code) if replacement is None else replacement)
        parts.append(child.tail or "")
    return "".join(parts)


def _discard_preceding(element: Element) -> None:
    """Remove from the tree everything that ends before `element` starts."""
    while (parent := element.getparent()) is not None:
        del parent[: parent.index(element)]
        element = parent


def _create_parser(encoding: str | None, **options: Any) -> Any:
    from lxml import etree  # imported here so that commands start without it

    return etree.XMLPullParser(
        encoding="utf-8" if encoding else None,
        resolve_entities="internal",
        remove_comments=True,
        remove_pis=True,
        collect_ids=False,
        **options,
    )


def _iter_chunks(
    path: PathLike, encoding: str | None, chunk_size: int = _CHUNK_SIZE
) -> Iterator[bytes]:
    """Yield the bytes of the file: unchanged, or converted to UTF-8 if `encoding` is given."""
    if encoding:
        for lines in batched(iter_lines(path, encoding=encoding), 256):
            yield "".join(f"{line}\n" for line in lines).encode()
    else:
        with open_input(path, "rb") as file:
            while chunk := file.read(chunk_size):
                yield chunk
