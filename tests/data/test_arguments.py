from pathlib import Path

import numpy as np
import pytest

from nmt_core.data.arguments import complete_languages, iter_text, parse_paths
from nmt_core.data.corpus import ParallelCorpus
from nmt_core.tasks.inputs import resolve_corpora

GERMAN, ENGLISH = ["Danke schön", "Guten Tag", "Ja"], ["Thank you", "Hello", "Yes"]
PAIRS = list(zip(GERMAN, ENGLISH, strict=True))


class DataFrame:
    """The part of pandas' interface that is used. Iterating gives the column names."""

    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)

    def __getitem__(self, name):
        return np.array(self.columns[name])


SOURCES = {
    "generator": lambda: (pair for pair in PAIRS),
    "zip": lambda: zip(GERMAN, ENGLISH, strict=True),
    "lists": lambda: [list(pair) for pair in PAIRS],
    "array": lambda: np.array(PAIRS),
    "set": lambda: set(PAIRS),
    "mapping": lambda: dict(PAIRS),
    "items": lambda: dict(PAIRS).items(),
    "rows": lambda: [{"id": 7, "en": y, "de": x} for x, y in PAIRS],
    "named rows": lambda: [{"target": y, "source": x} for x, y in PAIRS],
    "nested rows": lambda: [{"id": "7", "translation": {"en": y, "de": x}} for x, y in PAIRS],
    "columns": lambda: {"English": ENGLISH, "German": GERMAN},
    "nested column": lambda: {"translation": [{"en": y, "de": x} for x, y in PAIRS]},
    "data frame": lambda: DataFrame({"text_en": ENGLISH, "text_de": GERMAN}),
    "unnamed data frame": lambda: DataFrame({0: GERMAN, 1: ENGLISH}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_pairs_in_memory_can_be_read_repeatedly(kind):
    corpus = ParallelCorpus(SOURCES[kind](), "de", "en", 10)
    assert list(corpus) == list(corpus) == PAIRS


def test_languages_are_detected_from_keys():
    corpus, _ = resolve_corpora({"English": ENGLISH, "German": GERMAN}, None, None, None, None, 10)
    assert (corpus.src_lang, corpus.tgt_lang, next(iter(corpus))) == ("en", "de", PAIRS[0][::-1])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (42, "iterable of pairs, not 42"),
        (b"pairs.tsv", "iterable of pairs"),
        ([1, 2], "pair 1"),
        ([("a", "b"), "ab"], "pair 2"),
        ([("a", "b"), {"a", "b"}], "pair 2"),
        ([("a", float("nan"))], "pair 1"),
        ((GERMAN, ENGLISH), "zip"),
        ({"de": GERMAN, "en": ENGLISH[:2]}, "'de' has 3, 'en' has 2"),
        ({"de": GERMAN, "fr": ENGLISH}, "fr"),
        ({"de": GERMAN, "en": "Yes"}, "list"),
        ({"de": "Ja", "en": "Yes"}, "list"),
        ([{"de": "Ja", "en": "Yes"}, {"de": "Nein"}], "pair 2"),
        ([], "no usable pairs"),
    ],
)
def test_anything_but_pairs_is_a_user_error(refused, source, expected):
    with refused(expected):
        ParallelCorpus(source, "de", "en", 10).compute_stats()


def test_groups_of_file_names_are_not_read_as_pairs(file):
    first = str(file("a.de", "Ja\n")), str(file("a.en", "Yes\n"))
    corpus = ParallelCorpus(
        [first, file("b.tsv", "Nein\tNo way\n")], "de", "en", 10, documents=True
    )
    assert list(corpus) == [("Ja", "Yes"), ("", ""), ("Nein", "No way")]


def test_text_is_lines_or_files(file, refused):
    paths = [file("a.txt", "one\n"), file("b.txt", "two\n")]
    for text in (paths, map(str, paths), iter(["one", "two"]), np.array(["one", "two"])):
        assert list(iter_text(text)) == ["one", "two"]
    for text in (3, {"text": ["one"]}, [["one"]], ["one", None]):
        with refused("text"):
            list(iter_text(text))


def test_parse_paths_accepts_one_or_several(refused):
    assert parse_paths(Path("a"), "models") == parse_paths(iter(["a"]), "models") == ["a"]
    with refused("models must be a path, not None"):
        parse_paths(None, "models")


@pytest.mark.parametrize(
    ("given", "detected", "expected"),
    [
        ((None, None), ("de", "en"), ("de", "en")),
        (("en", None), ("de", "en"), ("en", "de")),
        ((None, "de-AT"), ("de", "en"), ("en", "de-AT")),
        (("fr", None), ("de", "en"), ("fr", "en")),
        (("src", None), ("de", "en"), ("src", "en")),
        (("en-GB", None), ("en-US", "en-GB"), ("en-GB", "en-US")),
        (("en", None), (None, "en"), ("en", None)),
    ],
)
def test_complete_languages(given, detected, expected):
    assert complete_languages(*given, detected) == expected
