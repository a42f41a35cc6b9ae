"""Parsers for the file layouts of the corpus publishers.

Members and columns are always listed in the order of the benchmark's two languages.
"""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from common.archives import ArchiveCache
from nmt_core.data.filtering import Row
from nmt_core.data.formats import read_pairs
from nmt_core.data.text_io import iter_lines, zip_aligned


class Source(Protocol):
    """A file or archive at `url` that holds rows of text."""

    @property
    def url(self) -> str: ...

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]: ...


def _iter_lenient_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`. Invalid bytes become U+FFFD, which the filter rejects."""
    return iter_lines(path, errors="replace")


@dataclass(frozen=True)
class AlignedFiles:
    """Two line-aligned archive members.

    The TED files have lines of `tags` between their sentences. These are skipped, except that
    `keep_titles` keeps the text of titles and descriptions. `escaped` text has the entities of the
    Moses tokenizer, such as &apos;, which are decoded.
    """

    url: str
    members: tuple[str, str]
    tags: bool = False
    keep_titles: bool = False
    escaped: bool = False

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]:
        return zip_aligned([(member, self._read_member(cache, member)) for member in self.members])

    def _read_member(self, cache: ArchiveCache, member: str) -> Iterator[str]:
        for line in _iter_lenient_lines(cache.extract_member(self.url, member)):
            text = re.sub("</?(title|description)>", "", line) if self.keep_titles else line
            if not (self.tags and text.lstrip().startswith("<")):
                yield html.unescape(text) if self.escaped else text


@dataclass(frozen=True)
class TsvFile:
    """Tab-separated, with the texts in these columns, from 0. A short row has an empty side."""

    url: str
    columns: tuple[int, int]
    member: str = ""

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]:
        for line in _iter_lenient_lines(cache.extract_member(self.url, self.member)):
            cells = line.split("\t") + [""] * (max(self.columns) + 1)
            yield tuple(cells[column] for column in self.columns)


@dataclass(frozen=True)
class XliffFile:
    """A <source> line and a <target> line for each pair, each with its language."""

    url: str
    languages: tuple[str, str]

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]:
        texts: dict[str, str] = {}
        markup = re.compile(r'<(source|target) xml:lang="(\w+)[^>]*>(.*?)</\1>')
        for line in _iter_lenient_lines(cache.extract_member(self.url)):
            for side, language, text in markup.findall(line):
                if side == "source":
                    texts = {}
                texts[language.lower()] = html.unescape(text)
                if side == "target":
                    yield tuple(texts.get(language, "") for language in self.languages)
                    texts = {}


@dataclass(frozen=True)
class SgmlFiles:
    """A test set in WMT's SGML, or in IWSLT's XML, which has the same <doc> and <seg>."""

    url: str
    members: tuple[str, str]

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]:
        return read_pairs(
            [cache.extract_member(self.url, member, ".sgm") for member in self.members], "", ""
        )


@dataclass(frozen=True)
class MonolingualFile:
    """Monolingual text."""

    url: str

    def iter_rows(self, cache: ArchiveCache) -> Iterable[Row]:
        return ((line,) for line in _iter_lenient_lines(cache.extract_member(self.url)))


def expand_pattern(pattern: str, first_lang: str, second_lang: str) -> tuple[str, str]:
    """Return the member names that `pattern` gives for the two languages."""
    return pattern.format(first_lang), pattern.format(second_lang)


def locate_wmt_test_set(url: str, stem: str, src_lang: str, tgt_lang: str) -> SgmlFiles:
    """Return the test set in the archive `url` whose `stem` is, say, test/newstest2016-enro."""
    return SgmlFiles(url, (f"{stem}-src.{src_lang}.sgm", f"{stem}-ref.{tgt_lang}.sgm"))
