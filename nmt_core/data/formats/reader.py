"""Reading pairs, or one side of them, from files in any supported format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import cast

from nmt_core.data.formats import markup
from nmt_core.data.formats.sides import KeyedSegments, Role
from nmt_core.data.formats.sources import (
    CorpusFiles,
    check_supported,
    detect_file_language,
    group_files,
    holds_pairs,
    is_table,
    open_tables,
    order_files,
)
from nmt_core.data.formats.table import Table, iter_cells, select_columns, select_pair_columns
from nmt_core.data.languages import is_same_language, parse_file_language, parse_hypothesis_language
from nmt_core.data.text_io import (
    MAX_READ_LINE_CHARACTERS,
    get_display_name,
    get_file_type,
    iter_lines,
    zip_aligned,
)
from nmt_core.errors import UserError
from nmt_core.files import PathLike

Pair = tuple[str, str]
TextFile = tuple[PathLike, Role] | tuple[PathLike, Role, str | None]  # path, role, language


def read_pairs(
    paths: Sequence[PathLike],
    src_lang: str,
    tgt_lang: str,
    blanks: bool = False,
    *,
    encoding: str | None = None,
) -> Iterator[Pair]:
    """Yield the (`src_lang`, `tgt_lang`) pairs of all corpora in `paths`, in order.

    Each file holds pairs, or is aligned line by line with the next file. Languages in names,
    headers and attributes decide the sides, and a missing side is "". With `blanks`, a table's
    blank row and the start of another corpus give ("", ""). `encoding` applies to files without
    a byte-order mark.
    """
    parts: list[Iterable[Pair]] = []
    for files in group_files(paths, src_lang, tgt_lang, encoding):
        if blanks and parts:
            parts.append([("", "")])
        if len(files) == 2:
            files = order_files(files, src_lang, tgt_lang, encoding)
            parts.append(_read_aligned_pairs(files, src_lang, tgt_lang, encoding))
        elif markup.is_markup_file(files[0]):
            parts.append(markup.read_markup_pairs(files[0], src_lang, tgt_lang, encoding))
        else:
            tables = open_tables(files[0], (src_lang, tgt_lang), encoding)
            parts.append(
                chain.from_iterable(
                    iter_cells(table, *select_pair_columns(table, src_lang, tgt_lang), blanks)
                    for table in tables
                )
            )
    return chain.from_iterable(parts)


def _read_aligned_pairs(
    files: CorpusFiles, src_lang: str, tgt_lang: str, encoding: str | None
) -> Iterator[Pair]:
    sides: list[TextFile] = [
        (files[0], "src", src_lang or None),
        (files[1], "ref", tgt_lang or None),
    ]
    first_texts = [next(iter(texts.items())) for texts in read_texts(sides, encoding=encoding)]
    return cast(Iterator[Pair], zip_aligned(first_texts))


def detect_language_pair(
    paths: Sequence[PathLike], *, encoding: str | None = None
) -> tuple[str | None, str | None]:
    """Return the source and target languages that `paths` declare, or None for either.

    The first corpus that declares a language in its names, header or attributes decides.
    """
    for files in group_files(paths, "", "", encoding):
        if len(files) == 2 and not holds_pairs(files[0], (), encoding):
            source, target = (detect_file_language(path, encoding) for path in files)
            if markup.is_markup_file(files[1]):  # a WMT reference file repeats the source
                target = target or markup.detect_markup_languages(files[1], encoding)[1]
        elif markup.is_markup_file(files[0]):
            source, target = markup.detect_markup_languages(files[0], encoding)
        elif is_table(files[0], (), encoding):
            columns = select_pair_columns(next(open_tables(files[0], (), encoding)), "", "")
            source, target = (column.language for column in columns)
        else:
            continue
        if source or target:
            return source, target
    return None, None


def read_segments(
    path: PathLike,
    role: Role,
    language: str | None = None,
    *,
    encoding: str | None = None,
    max_length: int = MAX_READ_LINE_CHARACTERS,
) -> Iterator[str]:
    """Yield one side of `path`, or every line if it is plain text. "-" is standard input.

    From a file of pairs, the side is the one in `language`; failing that, it is the first for
    the `role` "src", and the last for "ref" and "hyp". A segment of more than `max_length`
    characters is an error.
    """
    (texts,) = read_texts([(path, role, language)], max_length, encoding=encoding)
    return iter(next(iter(texts.values())))


def read_evaluation(
    systems: Sequence[PathLike],
    references: Sequence[PathLike],
    language: str | None = None,
    *,
    encoding: str | None = None,
) -> tuple[list[str], list[list[str]], list[list[str]]]:
    """Return the names of `systems`, their lines, and the lines of `references`, equally long.

    All are read in `language`, by default the first that a file's name declares.
    """
    declared = chain(map(parse_file_language, references), map(parse_hypothesis_language, systems))
    language = language or next(filter(None, declared), None)
    files: list[TextFile] = [(path, "ref", language) for path in references]
    files += [(path, "hyp", language) for path in systems]
    texts_by_file = read_texts(files, encoding=encoding)
    texts = [text for file in texts_by_file for text in file.items()]
    columns = [list(column) for column in zip(*zip_aligned(texts), strict=True)]
    if not columns:
        raise UserError(f"{texts[0][0]} is empty")
    reference_count = sum(len(file) for file in texts_by_file[: len(references)])
    system_names = [name for name, _ in texts[reference_count:]]
    return system_names, columns[reference_count:], columns[:reference_count]


def read_texts(
    files: Sequence[TextFile],
    max_length: int = MAX_READ_LINE_CHARACTERS,
    *,
    encoding: str | None = None,
) -> list[dict[str, Iterable[str]]]:
    """Return, for each of `files`, the segments of each of its texts by name.

    A file may hold several references or systems. Texts that have segment ids are matched by
    them, since WMT submissions do not all keep the order of the documents. A segment of more than
    `max_length` characters is an error.
    """
    result: list[dict[str, Iterable[str]]] = []
    first_keyed: dict[str, KeyedSegments] = {}
    for path, role, *languages in files:
        check_supported(path)
        language = languages[0] if languages else None
        if markup.is_markup_file(path):
            result.append(
                _read_markup_texts(path, role, language, max_length, encoding, first_keyed)
            )
        elif get_file_type(path) == ".zip":
            result.append({str(path): _read_archive(path, role, language, max_length, encoding)})
        elif is_table(path, [language or ""], encoding):
            result.append(_read_table_texts(path, role, language, max_length, encoding))
        else:
            _check_file_language(path, role, language)
            result.append({get_display_name(path): iter_lines(path, max_length, encoding=encoding)})
    return result


def _read_markup_texts(
    path: PathLike,
    role: Role,
    language: str | None,
    max_length: int,
    encoding: str | None,
    first_keyed: dict[str, KeyedSegments],
) -> dict[str, Iterable[str]]:
    """Return the texts of `path`, in the order of the first text that has segment ids.

    `first_keyed` holds that text by name, and is filled here if it is empty.
    """
    if not markup.holds_pairs(path, encoding):
        _check_file_language(path, role, language)
    labelled_texts = markup.read_markup_texts(path, role, language, encoding)
    texts: dict[str, Iterable[str]] = {}
    for label, keyed_segments in labelled_texts.items():
        has_label = label and (len(labelled_texts) > 1 or get_file_type(path) == ".xml")
        name = f"{path}:{label}" if has_label else str(path)
        remaining = iter(keyed_segments)
        head = list(islice(remaining, 1))
        segments: Iterable[str]
        if head and head[0][0] is not None:
            keyed = [*head, *remaining]
            if not first_keyed:
                first_keyed[f"{name} ({role})"] = keyed
            segments = markup.match_segments(first_keyed | {name: keyed})[name]
        else:  # a translation memory has no ids, and is streamed
            segments = (text for _, text in chain(head, remaining))
        texts[name] = _check_lengths(name, segments, max_length)
    return texts


def _check_file_language(path: PathLike, role: Role, language: str | None) -> None:
    if not language:
        return
    declared = parse_hypothesis_language(path) if role == "hyp" else parse_file_language(path)
    if declared and not is_same_language(declared, language):
        raise UserError(f"{path} is {declared!r} by its name, but expected {language!r}")


def _read_archive(
    path: PathLike, role: Role, language: str | None, max_length: int, encoding: str | None
) -> Iterator[str]:
    src_lang, tgt_lang = (language or "", "") if role == "src" else ("", language or "")
    for files in group_files([path], src_lang, tgt_lang, encoding):
        if len(files) == 2:
            files = order_files(files, src_lang, tgt_lang, encoding)
        member = files[0] if role == "src" else files[-1]
        yield from read_segments(member, role, language, encoding=encoding, max_length=max_length)


def _read_table_texts(
    path: PathLike, role: Role, language: str | None, max_length: int, encoding: str | None
) -> dict[str, Iterable[str]]:
    """Return the segments of each column that has `role`. Each column has its own pass."""

    def iter_column(tables: Iterable[Table], position: int) -> Iterator[str]:
        for table in tables:
            for column in select_columns(table, role, language)[position : position + 1]:
                # In a table of one column, a blank row is an empty segment.
                for text, _ in iter_cells(table, column, column, blanks=table.width == 1):
                    yield text

    tables = open_tables(path, [language or ""], encoding)
    first_table = next(tables)
    columns = select_columns(first_table, role, language)
    texts: dict[str, Iterable[str]] = {}
    for position, column in enumerate(columns):
        name = f"{path}:{column.heading}" if len(columns) > 1 else str(path)
        name += f" ({position + 1})" if name in texts else ""
        if position == 0:
            segments = iter_column(chain([first_table], tables), position)
        else:
            segments = iter_column(open_tables(path, [language or ""], encoding), position)
        texts[name] = _check_lengths(name, segments, max_length)
    return texts


def _check_lengths(name: str, segments: Iterable[str], max_length: int) -> Iterator[str]:
    for number, segment in enumerate(segments, start=1):
        if len(segment) > max_length:
            raise UserError(f"{name}, segment {number}: longer than {max_length:,} characters")
        yield segment
