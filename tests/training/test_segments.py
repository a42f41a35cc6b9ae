from itertools import pairwise
from random import Random

import numpy as np
import pytest
import torch

from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.segments import build_inputs_and_labels, build_segments, split_target
from nmt_core.data.tokenizer import BOS, DEL, EOS, MASK, PAD
from nmt_core.models.non_autoregressive import apply_random_mask


def test_retained_segments_form_target_and_deleted_segment_copies_previous():
    generator = Random(0)
    for _ in range(2000):
        target = list(range(10, 10 + generator.randint(1, 25)))
        k = generator.randint(1, 12)
        segments = build_segments(target, k, generator.random(), generator.random(), generator)
        assert len(segments) == k and segments[0][0] == target[0]
        assert [token for *tokens, end in segments if end == EOS for token in tokens] == target
        for previous, (*copy, end) in pairwise(segments):
            assert end == EOS or (end == DEL and copy and previous[: len(copy)] == copy)


@pytest.mark.parametrize(
    ("length", "k", "sizes"),
    [(7, 3, [3, 2, 2]), (6, 3, [2, 2, 2]), (2, 4, [1, 1, 0, 0]), (5, 1, [5])],
)
def test_split_target_gives_equal_lengths(length, k, sizes):
    assert [*map(len, split_target([*range(length)], k, False, Random(0)))] == sizes


def test_random_split_and_repetition_have_given_probabilities():
    generator = Random(0)
    target = list(range(10, 130))
    samples = [build_segments(target, 5, 0.3, 0.6, generator) for _ in range(3000)]
    is_equal = [len({len(ids) for ids in sample if ids[-1] == EOS}) == 1 for sample in samples]
    has_repetition = [any(DEL in ids for ids in sample) for sample in samples]
    assert np.mean(is_equal) == pytest.approx(0.7, abs=0.03)
    assert np.mean(has_repetition) == pytest.approx(0.6, abs=0.03)


def test_only_del_token_of_pseudo_repetition_has_label():
    a, b, c, d, e = range(10, 15)
    inputs, labels = build_inputs_and_labels([[a, b, c, EOS], [a, b, DEL], [d, e, EOS], [EOS]])
    assert inputs == [BOS, a, b, c, BOS, a, b, BOS, d, e, BOS]
    assert labels == [a, b, c, EOS, PAD, PAD, DEL, d, e, EOS, EOS]


@pytest.mark.parametrize(
    ("anneal", "progress", "is_equal"), [(True, 0, False), (True, 1, True), (False, 1, False)]
)
def test_random_splits_are_annealed_and_resampled(tiny_model, anneal, progress, is_equal):
    dataset = IndexedDataset.from_lists([[*range(10, 50), EOS]])
    model = tiny_model(50, family="recoversat", segments=4, repeat_rate=0.0, anneal_cuts=anneal)
    batches = TranslationBatchIterator(dataset, dataset, 100, 100, 1, model.collate)
    batches.progress = progress
    starts = {
        tuple(np.flatnonzero(batches.next_update()[0].decoder_input_ids == BOS)) for _ in range(5)
    }
    if is_equal:
        assert starts == {(0, 11, 22, 33)}
    else:
        assert len(starts) == 5


def test_cmlm_mask_count_is_uniform():
    torch.manual_seed(0)
    masked = apply_random_mask(torch.tensor([[10, 11, 12, 13, EOS, PAD]]).repeat(4000, 1)) == MASK
    assert (masked.sum(dim=1).bincount() / 4000).tolist() == pytest.approx(
        [0] + [0.25] * 4, abs=0.03
    )
    assert masked.float().mean(dim=0).tolist() == pytest.approx([0.625] * 4 + [0, 0], abs=0.03)
