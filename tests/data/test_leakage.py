import random

import networkx
import pytest

from nmt_core.data.leakage import (
    HeldOutIndex,
    find_connected_groups,
    hash_pairs,
    hash_sentence,
    split_by_group,
)


def test_overlap_ignores_case_spaces_and_punctuation():
    training = [("Guten Tag!", "Good day."), ("Ja", "Yes"), ("?", "!")]
    held_out = HeldOutIndex([("guten  tag", "GOOD DAY"), ("Ja", "Sure"), ("Ja", "Yes"), (".", ".")])
    assert (list(held_out.track_overlap(training)), held_out.overlap) == (training, 2)
    assert held_out.shares_sentence(("Klar", "sure!")) and not held_out.shares_sentence(("?", "!"))


def test_hashes_are_equal_iff_letters_and_digits_are():
    rng = random.Random(0)
    lines = ["a" + "".join(rng.choices("bBßä猫7 _.„\u00a0。", k=4)) for _ in range(2000)]
    text_hash_pairs = {
        ("".join(filter(str.isalnum, line.casefold())), hash_sentence(line)) for line in lines
    }
    assert (
        len(text_hash_pairs)
        == len(dict(text_hash_pairs))
        == len({key for _, key in text_hash_pairs})
    )


@pytest.mark.parametrize("seed", range(10))
def test_groups_are_connected_components_and_splits_do_not_leak(seed):
    rng = random.Random(seed)
    pairs = [(f"s{rng.randrange(400)}", f"t{rng.randrange(400)}") for _ in range(200 + 40 * seed)]
    components = list(networkx.connected_components(networkx.Graph(pairs)))
    component = {sentence: i for i, group in enumerate(components) for sentence in group}
    labels = find_connected_groups(hash_pairs(pairs))
    matched = {(label, component[source]) for label, (source, _) in zip(labels, pairs, strict=True)}
    assert len(matched) == len(components) == len(set(labels))

    split_indices = split_by_group(hash_pairs(pairs), [10, 20])
    assert len(set(zip(split_indices, labels, strict=True))) == len(components)
    assert 5 <= (split_indices == 1).sum() <= 10
    assert 10 <= (split_indices == 2).sum() <= 20


def test_corpus_of_one_group_cannot_be_split(refused):
    with refused("--valid"):
        split_by_group(hash_pairs([("a", "x"), ("b", "x"), ("b", "y")]), [1])
    assert sorted(split_by_group(hash_pairs([("a", "x"), ("b", "y")]), [5])) == [0, 1]
