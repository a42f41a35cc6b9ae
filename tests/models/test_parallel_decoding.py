"""Untrained float64 models, whose every dependence shows."""

import numpy as np
import pytest
import torch

from nmt_core.data.batching import TranslationBatch
from nmt_core.data.segments import build_inputs_and_labels
from nmt_core.data.tokenizer import BOS, DEL, EOS, MASK, PAD
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.search.beam import beam_search
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.search.mask_predict import (
    MAX_LENGTH_OFFSET,
    decode_non_autoregressive,
    mask_predict,
    select_target_lengths,
)
from nmt_core.search.semi_autoregressive import (
    build_hypotheses,
    decode_semi_autoregressive,
)
from nmt_core.settings.search import SearchSettings

PROCESSOR = LogitsProcessor(20, [0, 1, 2, 4, 5, 6, 7], [])
SOURCE = torch.tensor(
    [[8, 9, 10, 11, 12, EOS], [13, 14, EOS, PAD, PAD, PAD], [9, 8, 15, EOS, 0, 0]]
)
each_position = pytest.mark.parametrize("positions", ["sinusoidal", "rotary", "relative", "learnt"])


def decode_incrementally(model, source, grid):
    """Return the hidden states [steps, K, D] for the inputs `grid` [steps, K], with the cache."""
    state, rows = model.start(source), []
    for step in range(len(grid)):
        hidden, state = model.decode_parallel_step(state, torch.tensor([grid[: step + 1]]))
        rows.append(hidden[0])
    return torch.stack(rows)


@each_position
def test_recoversat_incremental_decoding_matches_teacher_forcing(tiny_model, positions):
    model = tiny_model(family="recoversat", segments=4, positions=positions)
    inputs, _ = build_inputs_and_labels([[10, 11, 12, EOS], [10, DEL], [EOS], [13, 14, EOS]])
    teacher_forced = model(SOURCE[:1], torch.tensor([[*inputs, PAD, PAD]]))[0, :-2]
    grid = [[BOS] * 4, [10, 10, PAD, 13], [11, PAD, PAD, 14], [12, PAD, PAD, PAD]]
    by_segment = decode_incrementally(model, SOURCE[:1], grid).transpose(0, 1)
    torch.testing.assert_close(by_segment[torch.tensor(grid).T != PAD], teacher_forced)
    assert not torch.allclose(teacher_forced[0], teacher_forced[4])  # two BOS


def test_recoversat_input_affects_its_step_and_later_ones_in_every_segment(tiny_model):
    model = tiny_model(family="recoversat", segments=3)
    inputs = torch.tensor([[BOS, 10, 11, 12, BOS, 10, 11, BOS, 13, 14]])
    position = torch.tensor([0, 1, 2, 3, 0, 1, 2, 0, 1, 2])
    for index in position.nonzero().flatten():
        changed = inputs.index_fill(1, index, 19)
        is_affected = (model(SOURCE[:1], changed) - model(SOURCE[:1], inputs))[0].norm(dim=1) > 1e-9
        assert is_affected.equal(position >= position[index])


@each_position
@pytest.mark.parametrize("length", [4, 5, 6])
def test_sat_incremental_decoding_matches_teacher_forcing(tiny_model, positions, length):
    model = tiny_model(family="sat", group=3, positions=positions)
    teacher_forced = model(SOURCE[:1], torch.tensor([[BOS, *range(10, 9 + length)]]))[0]
    stepped = decode_incrementally(model, SOURCE[:1], [[BOS] * 3, [10, 11, 12]])
    torch.testing.assert_close(stepped.flatten(0, 1)[:length], teacher_forced)
    assert not torch.allclose(teacher_forced[0], teacher_forced[1])


@pytest.mark.parametrize(("family", "k"), [("sat", "group"), ("recoversat", "segments")])
def test_one_token_per_step_equals_the_transformer(tiny_model, family, k):
    for seed in range(4):
        transformer, model = tiny_model(seed=seed), tiny_model(family=family, **{k: 1})
        model.load_state_dict(
            {n: 0 * t for n, t in model.state_dict().items()} | transformer.state_dict()
        )
        grids = decode_semi_autoregressive(
            model, SOURCE, [9] * 3, model.build_logit_mask(PROCESSOR)
        )
        for grid, (expected_hypothesis, *_) in zip(
            grids, beam_search(transformer, SOURCE, [9] * 3, PROCESSOR, 1), strict=True
        ):
            (hypothesis,) = build_hypotheses(model, grid, 9, 1.0)
            assert hypothesis.tokens == expected_hypothesis.tokens
            assert expected_hypothesis.cut_off or hypothesis.score == pytest.approx(
                expected_hypothesis.score
            )


def test_flatten_output(tiny_model):
    grid = np.array([[10, 10, EOS, 13], [11, DEL, PAD, EOS], [EOS, PAD, PAD, PAD]])
    assert tiny_model(family="recoversat").flatten_output(grid) == [10, 11, 13]
    assert tiny_model(family="sat").flatten_output(np.array([[10, 11, 12], [13, EOS, 14]])) == [
        10,
        11,
        12,
        13,
    ]


@pytest.mark.parametrize("family", ["nat", "cmlm", "sat", "recoversat"])
@pytest.mark.parametrize("seed", range(3))
def test_output_is_independent_of_the_batch(tiny_model, family, seed):
    model, max_lengths = tiny_model(family=family, seed=seed), np.array([12, 5, 8])

    def generate_rows(rows):
        source = SOURCE[rows, : (SOURCE[rows] != PAD).sum(dim=1).max()]
        if family.endswith("sat"):
            grids = decode_semi_autoregressive(
                model, source, max_lengths[rows], model.build_logit_mask(PROCESSOR)
            )
            return [
                build_hypotheses(model, g, n, 1.0)
                for g, n in zip(grids, max_lengths[rows], strict=True)
            ]
        generators = [np.random.default_rng(row) for row in rows] if seed else ()
        return decode_non_autoregressive(
            model, source, max_lengths[rows], PROCESSOR, SearchSettings(beam=3), 3, generators
        )

    for row, batched in enumerate(generate_rows([0, 1, 2])):
        (unbatched,) = generate_rows([row])
        assert [h.tokens for h in batched] == [h.tokens for h in unbatched]
        assert [h.score for h in batched] == pytest.approx([h.score for h in unbatched])
        assert all(0 < len(h.tokens) <= max_lengths[row] and min(h.tokens) > DEL for h in unbatched)


def test_forced_prefix_starts_its_segment(tiny_model):
    model = tiny_model(family="recoversat", segments=3)
    for grid in decode_semi_autoregressive(
        model, SOURCE, [9] * 3, model.build_logit_mask(PROCESSOR), {2: [18, 19]}
    ):
        assert grid.tokens[:2, 2].tolist() == [18, 19]


def test_uniform_copy_by_hand(tiny_model):
    copies = tiny_model(family="nat").initialize_output_tokens(
        SOURCE[:2], torch.tensor([[3, 1], [4, 5]]), 5, 0.0
    )
    assert copies[0].tolist() == [[8, 11, EOS, PAD, PAD], [8, PAD, PAD, PAD, PAD]]
    assert copies[1].tolist() == [[13, 14, 14, EOS, PAD], [13, 14, 14, EOS, EOS]]


def test_mask_predict_masks_the_least_likely_and_keeps_old_probabilities(tiny_model):
    model, recorded_inputs = tiny_model(family="cmlm"), []
    model.target_embedding.register_forward_pre_hook(lambda _, x: recorded_inputs.append(x[0][0]))
    inputs, state = torch.tensor([[MASK] * 8 + [EOS, PAD]]), model.start(SOURCE[:1])
    with torch.no_grad():
        (tokens,), (log_probs,) = mask_predict(
            model, state, inputs, inputs == MASK, torch.arange(8), 4
        )
    passes, expected = [*recorded_inputs], torch.zeros(10).double()
    assert [int((input_ids == MASK).sum()) for input_ids in passes] == [8, 6, 4, 2]
    for input_ids in passes:
        hidden, is_kept = input_ids == MASK, (input_ids != MASK)[:8]
        assert not is_kept.any() or expected[hidden].max() <= expected[:8][is_kept].min()
        expected[hidden] = model.head(model(SOURCE[:1], input_ids[None]))[0, hidden, 8:].amax(dim=1)
    torch.testing.assert_close(log_probs, expected)
    assert tokens[~hidden].equal(input_ids[~hidden])


def test_lengths_are_the_likeliest_that_fit_or_are_drawn_by_their_probability():
    offset_log_probs = np.full((1, 2 * MAX_LENGTH_OFFSET), -50.0)
    offset_log_probs[0, MAX_LENGTH_OFFSET + np.array([-4, 0, 1, 9])] = np.log(
        [0.4, 0.05, 0.15, 0.4]
    )  # 1, 5, 6 and 14
    arguments = offset_log_probs, np.array([5]), np.array([10])
    assert select_target_lengths(*arguments, 2, None)[0].tolist() == [[6, 5]]
    drawn, _ = select_target_lengths(
        *arguments, 2000, np.random.default_rng(0).gumbel(size=(1, 2000, 256))
    )
    assert np.mean(drawn == 6) == pytest.approx(0.75, abs=0.03)


def test_nat_loss_is_token_loss_plus_length_loss(tiny_model):
    model, targets = tiny_model(family="nat"), np.array([[15, 16, EOS, PAD], [17, 18, 19, EOS]])
    expected = 0
    for source, copy, target in (
        (SOURCE[:1], [8, 11, EOS], targets[0, :3]),
        (SOURCE[1:2, :3], [13, 14, 14, EOS], targets[1]),
    ):
        log_probs, n = model.head(model(source, torch.tensor([copy])))[0], len(target)
        length = model.predict_length_offset(model.start(source))[0, n - source.size(1) + 128]
        expected -= log_probs[range(n), target].sum() + 0.1 * n * length
    loss = model.compute_loss(TranslationBatch.collate(SOURCE[:2].numpy(), targets), CrossEntropy())
    torch.testing.assert_close(loss, expected)
