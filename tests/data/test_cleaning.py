import pytest

from nmt_core.data.cleaning import get_length_rejection_reason
from nmt_core.data.corpus import ParallelCorpus
from nmt_core.settings.training import DataSettings


def test_unusable_pairs_are_dropped_and_counted(file):
    paths = [file("s", f"a\n\nc\n{'d' * 999}\ne\n"), file("t", "x\ny\n z \nw\n\u3000\n")]
    corpus = ParallelCorpus(paths, "de", "en", max_length=10)
    assert list(corpus) == [("a", "x"), ("c", "z")]
    assert corpus.compute_stats().drop_counts == {"empty": 2, "too long": 1}


def test_corpus_without_usable_pairs_is_refused(file, refused):
    with refused("no usable pairs", "a.tsv", "1 empty"):
        ParallelCorpus(file("a.tsv", "a\t\n"), "de", "en", 10).compute_stats()


def test_corpus_sha256_depends_only_on_text(file):
    def hash_corpus(source):
        return ParallelCorpus(source, "de", "en", 10).compute_stats().sha256

    assert hash_corpus([("a", "b")]) == hash_corpus(file("a.tsv", "\ufeffa\tb\r\n\r\n"))
    assert hash_corpus([("a", "bc")]) != hash_corpus([("ab", "c")])


def test_malformed_pairs_are_refused(refused):
    with refused("pair 2"):
        ParallelCorpus([("a", "b"), ("a", None)], "de", "en", 10).compute_stats()


@pytest.mark.parametrize(
    ("lengths", "expected_reason"),
    [((6, 2), None), ((7, 7), "too long"), ((1, 4), "length ratio"), ((0, 1), "empty")],
)
def test_length_filter_names_the_rejection_reason(lengths, expected_reason):
    source, target = ([5] * n for n in lengths)
    assert (
        get_length_rejection_reason(source, target, DataSettings(max_length=6, max_ratio=3))
        == expected_reason
    )
