"""What kind of file a path is, and how a list of files divides into corpora."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nmt_core.data.formats import markup
from nmt_core.data.formats.archive import list_corpus_files
from nmt_core.data.formats.delimited import open_delimited
from nmt_core.data.formats.records import open_json, open_parquet
from nmt_core.data.formats.sides import select_sides
from nmt_core.data.formats.table import Table
from nmt_core.data.formats.workbook import open_workbook
from nmt_core.data.languages import parse_column_language, parse_file_language
from nmt_core.data.text_io import ZipMember, get_display_name, get_file_type
from nmt_core.errors import UserError
from nmt_core.files import PathLike

CorpusFiles = tuple[PathLike, ...]  # one file of pairs, or two aligned files

# Tatoeba's exports, such as deu.txt in deu-eng.zip, have English in the first column.
_TATOEBA_NAME = re.compile(r"[a-z]{3}\.txt")
_DELIMITED_SUFFIXES = (".tsv", ".tab", ".csv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_TABLE_SUFFIXES = (*_DELIMITED_SUFFIXES, *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, ".parquet")
_PLAIN_TEXT_SUFFIXES = (".source", ".target")  # each is one side of a corpus
_UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "save it as .xlsx or .csv"),
    **dict.fromkeys((".docx", ".odt", ".pdf", ".rtf"), "save it as plain text"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zst"), "unpack it first"),
    ".arrow": "save it as Parquet or JSON Lines",
}


def open_tables(path: PathLike, languages: Sequence[str], encoding: str | None) -> Iterator[Table]:
    """Yield the tables in `path`; an unknown suffix means TSV. Only a workbook has several.

    `languages` are those that the caller expects, and help to recognise a header.
    """
    suffix = get_file_type(path)
    languages = [language for language in languages if language]
    if suffix in _WORKBOOK_SUFFIXES:
        tables = open_workbook(path, languages)
    elif suffix in _JSON_SUFFIXES:
        tables = iter([open_json(path, languages, encoding)])
    elif suffix == ".parquet":
        tables = iter([open_parquet(path, languages)])
    else:
        tables = iter([open_delimited(path, languages, encoding)])
    for table in tables:
        _apply_file_name(table, path)
        yield table


def _apply_file_name(table: Table, path: PathLike) -> None:
    """Give two columns without headings the languages in a name such as corpus.de-en.tsv."""
    if len(table.columns) != 2 or any(column.heading for column in table.columns):
        return
    languages = _parse_file_direction(path)
    has_attribution = any("Attribution: tatoeba.org" in str(row[-1]) for row in table.sample[:1])
    if has_attribution or _TATOEBA_NAME.fullmatch(Path(path).name):
        language = parse_column_language(re.split(r"[._-]", Path(path).name)[0])
        languages = ("en", language) if language and language != "en" else None
    if languages:
        columns = zip(table.columns, languages, strict=True)
        table.columns = [replace(column, language=language) for column, language in columns]


def _parse_file_direction(path: PathLike) -> tuple[str, str] | None:
    """Return the two languages in a name such as corpus.de-en.tsv, or None."""
    pattern = r"(?<![^._-])(?=([a-z]{2,3})[-_]([a-z]{2,3})\.)"
    for first, second in re.findall(pattern, Path(path).name):
        is_one_language = parse_column_language(f"{first}-{second}") is not None  # pt-br
        source, target = parse_column_language(first), parse_column_language(second)
        if source and target and not is_one_language:
            return source, target
    return None


def check_supported(path: PathLike) -> None:
    """Raise `UserError` if the suffix of `path` is that of a format that is not read."""
    if hint := _UNSUPPORTED_SUFFIXES.get(get_file_type(path)):
        raise UserError(f"{path}: the format {get_file_type(path)} is not read; {hint}")


def is_table(path: PathLike, languages: Sequence[str], encoding: str | None) -> bool:
    """Return whether `path` is a table, by its suffix or else by its first rows.

    Plain text may contain tabs. So it is a table only if its name has no language, and it has
    two columns of text, under a header or in each of several rows.
    """
    if get_file_type(path) in _TABLE_SUFFIXES:
        return True
    if get_file_type(path) in _PLAIN_TEXT_SUFFIXES:
        return False
    can_reopen = isinstance(path, ZipMember) or (path != "-" and Path(path).is_file())
    if not can_reopen or (
        parse_file_language(path) and not _TATOEBA_NAME.fullmatch(Path(path).name)
    ):
        return False
    table = next(open_tables(path, languages, encoding))
    rows = [cells for cells in table.sample if len(cells) >= table.width]
    columns = [c for c in table.text_columns if any(cells[c.index].strip() for cells in rows)]
    if len(columns) < 2 or len(rows) < 0.9 * len(table.sample):
        return False
    return table.header is not None or len(rows) > 1


def holds_pairs(path: PathLike, languages: Sequence[str], encoding: str | None) -> bool:
    """Return whether `path` holds both sides of a corpus."""
    if markup.is_markup_file(path):
        return markup.holds_pairs(path, encoding)
    if not is_table(path, languages, encoding):
        return False
    return len(next(open_tables(path, languages, encoding)).text_columns) > 1


def group_files(
    paths: Sequence[PathLike], src_lang: str, tgt_lang: str, encoding: str | None
) -> list[CorpusFiles]:
    """Return the corpora in `paths`: each file of pairs alone, and other files two by two."""
    if not paths:
        raise UserError("expected a file of pairs or two aligned files, got no file")
    corpora: list[CorpusFiles] = []
    languages = (src_lang, tgt_lang)
    remaining = list(paths)
    for path in paths:
        check_supported(path)
    while remaining:
        path = remaining.pop(0)
        if get_file_type(path) == ".zip":
            members = list_corpus_files(path, src_lang, tgt_lang)
            corpora += group_files(members, src_lang, tgt_lang, encoding)
        elif len(paths) == 1:
            corpora.append((path,))
        elif len(paths) == 2 and remaining and _is_test_set(paths, languages, encoding):
            corpora.append((path, remaining.pop()))
        elif holds_pairs(path, languages, encoding):
            corpora.append((path,))
        elif (
            not remaining
            or get_file_type(remaining[0]) == ".zip"
            or holds_pairs(remaining[0], languages, encoding)
        ):
            raise UserError(
                f"{get_display_name(path)} holds one language; expected its translation after it"
            )
        elif Path(path) == Path(remaining[0]):
            raise UserError(f"{path} is given as both source and target")
        else:
            corpora.append((path, remaining.pop(0)))
    return corpora


def _is_test_set(paths: Sequence[PathLike], languages: Sequence[str], encoding: str | None) -> bool:
    """Return whether two `paths` are source and reference, though one is WMT XML with both."""
    suffixes = [get_file_type(path) for path in paths]
    if ".xml" not in suffixes or ".zip" in suffixes:
        return False
    pair_files = {Path(path) for path in paths if holds_pairs(path, languages, encoding)}
    return len(pair_files) == 1 and get_file_type(pair_files.pop()) == ".xml"


def detect_file_language(path: PathLike, encoding: str | None) -> str | None:
    """Return the language that a file of one side declares in its name or its markup."""
    language = parse_file_language(path)
    if language is None and markup.is_markup_file(path) and not markup.holds_pairs(path, encoding):
        return markup.detect_markup_languages(path, encoding)[0]
    return language


def order_files(
    files: CorpusFiles, src_lang: str, tgt_lang: str, encoding: str | None
) -> CorpusFiles:
    """Return two aligned `files` as source and target, by the languages that they declare."""
    first, second = (detect_file_language(path, encoding) or "" for path in files)
    if order := select_sides((first, second), (src_lang, tgt_lang)):
        return tuple(files[index] for index in order)
    declared = " and ".join(
        f"{path} is {language!r}"
        for path, language in zip(files, (first, second), strict=True)
        if language
    )
    expected = " and ".join(repr(language) for language in (src_lang, tgt_lang) if language)
    raise UserError(f"{declared}, but expected {expected}")
