"""The entry points for TMX, XLIFF, WMT XML, IWSLT XML and SGML files."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from nmt_core.data.formats import sgml, tmx, wmt_xml, xliff
from nmt_core.data.formats.sides import KeyedSegments, LanguagePair, Role, number_repeated_keys
from nmt_core.data.formats.xml_parsing import read_root_name
from nmt_core.data.languages import parse_language
from nmt_core.data.text_io import get_file_type
from nmt_core.errors import UserError
from nmt_core.files import PathLike

_READER_BY_SUFFIX = {
    ".tmx": tmx,
    ".xlf": xliff,
    ".xliff": xliff,
    ".sdlxliff": xliff,
    ".mqxliff": xliff,
    ".sgm": sgml,
    ".sgml": sgml,
    ".xml": None,  # the root element decides
}
_READER_BY_ROOT = {
    "tmx": tmx,
    "xliff": xliff,
    "mteval": sgml,
    "srcset": sgml,
    "refset": sgml,
    "tstset": sgml,
}


def is_markup_file(path: PathLike) -> bool:
    """Return whether the suffix of `path`, under any compression, is that of a markup format."""
    return get_file_type(path) in _READER_BY_SUFFIX


def holds_pairs(path: PathLike, encoding: str | None = None) -> bool:
    """Return whether `path` holds both sides: TMX, XLIFF, or WMT XML with references."""
    reader = _select_reader(path, encoding)
    return wmt_xml.holds_pairs(path, encoding) if reader is wmt_xml else reader is not sgml


def read_markup_pairs(
    path: PathLike, src_lang: str, tgt_lang: str, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """Return the pairs of `path` from `src_lang` to `tgt_lang`. A missing side is ""."""
    reader = _select_reader(path, encoding)
    if reader is sgml:
        raise UserError(f"{path} holds one side; expected a source file and a target file")
    return reader.read_pairs(path, src_lang, tgt_lang, encoding)


def read_markup_texts(
    path: PathLike, role: Role, language: str | None = None, encoding: str | None = None
) -> dict[str, KeyedSegments]:
    """Return one side of `path`: for each system or translator, its (key, text) in file order.

    The side is the one in `language`, or else the one that has `role`. A key is (document id,
    segment id) in a test set, and None in TMX and XLIFF, which are streamed.
    """
    return _select_reader(path, encoding).read_texts(path, role, language, encoding)


def detect_markup_languages(path: PathLike, encoding: str | None = None) -> LanguagePair:
    """Return the source and target languages that `path` declares, or None for each it does not.

    A file that holds one side gives the language of its text first.
    """
    tags = _select_reader(path, encoding).detect_languages(path, encoding)
    first, second = (tag and (parse_language(tag) or tag) for tag in tags)
    return first or None, second or None


def match_segments(named_texts: Mapping[str, KeyedSegments]) -> dict[str, list[str]]:
    """Return each of `named_texts` in the order of the first that has keys.

    Submissions do not all keep the order of the documents. Segments with the same key are matched
    in file order, and a text without keys keeps its order.
    """
    matched: dict[str, list[str]] = {}
    first_name = ""
    first_texts: dict[tuple[Any, ...], str] = {}
    for name, keyed_segments in named_texts.items():
        segments = list(keyed_segments)
        if not segments or segments[0][0] is None:
            matched[name] = [text for _, text in segments]
            continue
        texts = number_repeated_keys(segments)
        if not first_texts:
            first_name, first_texts = name, texts
        if texts.keys() != first_texts.keys():
            key = next(k for k in first_texts | texts if (k in texts) != (k in first_texts))
            raise UserError(
                f"{name} does not match {first_name}: segment {key[1]} of document {key[0]} is "
                f"missing from {first_name if key in texts else name}"
            )
        matched[name] = [texts[key] for key in first_texts]
    return matched


def _select_reader(path: PathLike, encoding: str | None) -> ModuleType:
    """Return the module that reads `path`."""
    reader = _READER_BY_SUFFIX[get_file_type(path)]
    return reader or _READER_BY_ROOT.get(read_root_name(path, encoding), wmt_xml)
