import pytest

from nmt_core import faults
from nmt_core.evaluation.repetition import Faults


def test_faults_matches_worked_examples():
    assert faults(["a a b"], ["a b c d"]) == (1 / 3, 1 / 2)
    assert faults(["a b.", "a", ""], ["a a.", "a", "b"]) == (0, 2 / 5)


def test_above_returns_relative_increase_in_per_cent():
    assert Faults(0.03, 0.3).above(Faults(0.02, 0.4)) == pytest.approx((50, -25))
    assert Faults(0.1, 0.1).above(Faults(0, 0.1)) == (None, 0)


@pytest.mark.parametrize(("distance", "is_repeated"), [(9, True), (10, False)])
def test_faults_counts_repetitions_within_nine_tokens(distance, is_repeated):
    line = " ".join(["x", *"abcdefghi"[: distance - 1], "x"])
    assert bool(faults([line], [line]).repeated) == is_repeated


def test_faults_counts_characters_in_thai():
    assert faults(["กกข"], ["กขคง"]) == (1 / 3, 1 / 2)


def test_faults_rejects_unequal_lengths(refused):
    with refused("1 translations for 2"):
        faults(["a"], ["a", "b"])
