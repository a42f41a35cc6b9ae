"""Writing a benchmark's filtered training, validation, test and monolingual text."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.archives import WMT, ArchiveCache
from common.layouts import MonolingualFile, Source
from nmt_core.cli.options import Parser
from nmt_core.data.cleaning import describe_drop_counts
from nmt_core.data.downloads import get_download_directory
from nmt_core.data.filtering import Row, filter_rows, load_language_identifier
from nmt_core.data.large_corpora import LARGE_CORPORA, REPORT_FILE
from nmt_core.errors import UserError
from nmt_core.files import acquire_lock, atomic_write, write_json
from nmt_core.log import log


@dataclass(frozen=True)
class Benchmark:
    """The sources of the corpus `name`, a key of `LARGE_CORPORA`."""

    name: str
    train: Sequence[Source]
    valid: Sequence[Source] | int  # or n, for every n-th training pair
    test: Sequence[Source]
    also_held_out: Sequence[Source] = ()  # the other direction's test sets
    news_crawl: Sequence[int] = ()  # the default years
    prefilter: Callable[[Row], bool] | None = None  # selects training pairs before the split


def prepare_corpus(
    benchmark: Benchmark, mirror: str | None, workers: int, years: Sequence[int]
) -> Path:
    """Download, filter and write `benchmark`, and return its directory.

    `mirror` is a base URL for all downloads, `workers` the number of filtering processes, and
    `years` those of News Crawl. Downloads are cached, so a rerun repeats only the filtering.
    """
    # Report a missing py3langid before downloading.
    load_language_identifier(LARGE_CORPORA[benchmark.name].languages)
    directory = get_download_directory() / "prepared" / benchmark.name
    with acquire_lock(directory / "lock", f"another process is preparing {directory}"):
        cache = ArchiveCache(directory / ".nmt-scratch", mirror)
        shutil.rmtree(cache.temporary_directory, ignore_errors=True)
        cache.temporary_directory.mkdir()
        try:
            report = _write_splits(benchmark, cache, directory, workers, years)
        finally:
            shutil.rmtree(cache.temporary_directory)
        write_json(directory / REPORT_FILE, report | {"sha256": cache.sha256_by_url})
    return directory


def _write_splits(
    benchmark: Benchmark, cache: ArchiveCache, directory: Path, workers: int, years: Sequence[int]
) -> dict[str, Any]:
    """Write every split to `directory`, and return the row counts of each."""
    languages = LARGE_CORPORA[benchmark.name].languages
    news_crawls = {language: _list_news_crawl(language, years) for language in languages if years}
    valid_sources = () if isinstance(benchmark.valid, int) else benchmark.valid
    test_sources = [*benchmark.test, *benchmark.also_held_out]
    for source in chain(valid_sources, test_sources, benchmark.train, *news_crawls.values()):
        cache.fetch_archive(source.url)  # report a dead URL before hours of filtering

    if isinstance(benchmark.valid, int):
        numbered_rows = enumerate(_iter_training_rows(benchmark, cache, Counter()), start=1)
        valid = [row for number, row in numbered_rows if number % benchmark.valid == 0 and all(row)]
    else:
        valid = list(_iter_rows(benchmark.valid, cache))
    test = list(_iter_rows(benchmark.test, cache))
    held_out_rows = chain(valid, test, _iter_rows(benchmark.also_held_out, cache))
    held_out = [text for row in held_out_rows for text in row]

    def write_filtered_split(
        split: str, row_languages: Sequence[str], rows: Iterable[Row], drop_counts: Counter[str]
    ) -> dict[str, Any]:
        database_path = cache.temporary_directory / f"{split}.{row_languages[0]}.sqlite"
        rows = filter_rows(rows, row_languages, held_out, drop_counts, database_path, workers)
        return _write_split(directory, split, row_languages, rows, drop_counts)

    report = {
        "valid": _write_split(directory, "valid", languages, valid, Counter()),
        "test": _write_split(directory, "test", languages, test, Counter()),
    }
    train_drop_counts: Counter[str] = Counter()
    train_rows = _iter_training_rows(benchmark, cache, train_drop_counts)
    report["train"] = write_filtered_split("train", languages, train_rows, train_drop_counts)
    for language, sources in news_crawls.items():
        lines = _iter_rows(sources, cache)
        report[f"mono.{language}"] = write_filtered_split("mono", [language], lines, Counter())
    return report


def _list_news_crawl(language: str, years: Sequence[int]) -> list[Source]:
    return [
        MonolingualFile(f"{WMT}/news-crawl/{language}/news.{year}.{language}.shuffled.deduped.gz")
        for year in years
    ]


def _iter_rows(sources: Iterable[Source], cache: ArchiveCache) -> Iterator[Row]:
    for source in sources:
        name = source.url.rpartition("/")[2]
        yield from tqdm(source.iter_rows(cache), name, unit=" rows", disable=None, leave=False)
        cache.delete_extracted_files()


def _iter_training_rows(
    benchmark: Benchmark, cache: ArchiveCache, drop_counts: Counter[str]
) -> Iterator[Row]:
    for row in _iter_rows(benchmark.train, cache):
        if benchmark.prefilter is None or benchmark.prefilter(row):
            yield row
        else:
            drop_counts["prefilter"] += 1


def _write_split(
    directory: Path,
    split: str,
    languages: Sequence[str],
    rows: Iterable[Row],
    drop_counts: Counter[str],
) -> dict[str, Any]:
    """Write `rows` to one file for each of `languages`, and return the split's report entry."""
    paths = [directory / f"{split}.{language}" for language in languages]
    row_count = 0
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_write(path)) for path in paths]
        for row in rows:
            row_count += 1
            for file, text in zip(files, row, strict=True):
                file.write(text.strip().encode() + b"\n")
        if row_count == 0:
            raise UserError(f"no rows are left for {paths[0]}; has the publisher's layout changed?")
        # An existing report describes the files that are about to be replaced.
        (directory / REPORT_FILE).unlink(missing_ok=True)
    log.info(
        f"{split} {'-'.join(languages)}: {row_count:,} kept "
        f"(dropped: {describe_drop_counts(drop_counts)})"
    )
    return {"kept": row_count, "dropped": dict(drop_counts)}


def main(benchmark: Benchmark, description: str | None, argv: Sequence[str] | None = None) -> int:
    """Prepare `benchmark` with the command-line arguments `argv`, and return the exit status."""
    parser = Parser(description=description)
    parser.add_argument("--mirror", metavar="URL", help="fetch each file from URL/host/path")
    parser.add_argument(
        "--workers", metavar="N", type=int, help="filtering processes (default: one per core)"
    )
    if benchmark.news_crawl:
        parser.add_argument(
            "--news-crawl",
            dest="years",
            metavar="YEAR",
            type=int,
            nargs="*",
            help=f"years of monolingual news, or none (default: {benchmark.news_crawl[0]})",
        )
    try:
        options = vars(parser.parse_args(argv))  # has only the options that were given
        workers = options.get("workers", os.cpu_count() or 1)
        if workers < 1:
            raise UserError(f"--workers must be at least 1, got {workers}")
        years = options.get("years", benchmark.news_crawl)
        directory = prepare_corpus(benchmark, options.get("mirror"), workers, years)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"prepared {directory}; train on it with: nmt train --data {benchmark.name}")
    return 0
