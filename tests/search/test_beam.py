from itertools import product

import pytest
import torch

from nmt_core.data.tokenizer import BOS, EOS, PAD, UNK
from nmt_core.search.beam import beam_search, select_top_candidates
from nmt_core.search.logits_processor import LogitsProcessor

PROCESSOR = LogitsProcessor(9, suppressed_token_ids=[PAD, UNK, BOS], whitespace_token_ids=[])
SOURCE = torch.tensor([[4, 5, 6, 4, 5, 6, 4, EOS], [6, EOS] + [PAD] * 6, [5, 5, EOS] + [PAD] * 5])


@torch.no_grad()
def compute_log_probs(model, source, tokens):
    """Return the log-probabilities [T, V] under teacher forcing, without a cache."""
    return model.head(model(source[None], torch.tensor([[BOS, *tokens]])))[0]


def compute_score(model, source, tokens, penalty):
    total = compute_log_probs(model, source, tokens)[range(len(tokens) + 1), [*tokens, EOS]].sum()
    return total.item() / (len(tokens) + 1) ** penalty


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("seed", range(2))
def test_wide_beam_equals_exhaustive_search(tiny_model, penalty, seed):
    model = tiny_model(7, seed)
    max_lengths = [4, 2, 3]
    hypothesis_lists = beam_search(model, SOURCE, max_lengths, PROCESSOR, 120, penalty)
    for source, max_length, hypotheses in zip(SOURCE, max_lengths, hypothesis_lists, strict=True):
        all_outputs = [
            list(t) for n in range(1, max_length + 1) for t in product((4, 5, 6), repeat=n)
        ]
        ranked = sorted(
            ((compute_score(model, source, t, penalty), t) for t in all_outputs), reverse=True
        )
        assert [h.tokens for h in hypotheses] == [tokens for _, tokens in ranked]
        assert [h.score for h in hypotheses] == pytest.approx([score for score, _ in ranked])
        assert [h.cut_off for h in hypotheses] == [len(h.tokens) == max_length for h in hypotheses]


@pytest.mark.parametrize("seed", range(8))
def test_beam_size_one_equals_greedy_search(tiny_model, seed):
    model = tiny_model(8, seed)
    for source, hypotheses in zip(
        SOURCE, beam_search(model, SOURCE, [9] * 3, PROCESSOR, 1), strict=True
    ):
        tokens = []
        while len(tokens) < 9:
            min_token_id = EOS if tokens else EOS + 1
            token = min_token_id + int(
                compute_log_probs(model, source, tokens)[-1, min_token_id:].argmax()
            )
            if token == EOS:
                break
            tokens.append(token)
        assert hypotheses[0].tokens == tokens


@pytest.mark.parametrize("seed", range(8))
def test_beam_search_is_independent_of_batching(tiny_model, seed):
    model = tiny_model(9, seed)
    max_lengths = [20, 6, 11]
    batched_lists = beam_search(model, SOURCE, max_lengths, PROCESSOR, 4)
    for source, max_length, hypotheses in zip(SOURCE, max_lengths, batched_lists, strict=True):
        (unbatched,) = beam_search(model, source[source != PAD][None], [max_length], PROCESSOR, 4)
        assert len(hypotheses) >= 4
        assert [h.tokens for h in hypotheses] == [h.tokens for h in unbatched]
        expected = [compute_score(model, source, h.tokens, 1.0) for h in unbatched]
        assert [h.score for h in hypotheses] == pytest.approx(expected)


class BigramModel:
    """A model in which the next token depends only on the previous one."""

    def __init__(self, rows):
        self.table = torch.full((7, 7), 1e-9)
        for previous_token, row in rows.items():
            self.table[previous_token, list(row)] = torch.tensor(list(row.values()))

    def start(self, source): ...

    def reorder(self, state, batch_indices, beam_indices): ...

    def step(self, state, tokens):
        return self.table[tokens].log(), None


def test_beam_size_two_finds_what_greedy_search_misses():
    model = BigramModel(
        {BOS: {4: 0.6, 5: 0.4}, 4: {EOS: 0.5, 4: 0.2, 6: 0.3}, 5: {EOS: 1.0}, 6: {EOS: 1.0}}
    )
    for beam, tokens, probability in ((1, [4], 0.3), (2, [5], 0.4)):
        best = beam_search(model, SOURCE[:1], [9], PROCESSOR, beam, length_penalty=0)[0][0]
        assert (best.tokens, torch.e**best.score) == (tokens, pytest.approx(probability))


def test_beam_search_never_returns_empty_or_whitespace_output():
    row = {PAD: 0.2, UNK: 0.2, BOS: 0.2, EOS: 0.2, 6: 0.19, 4: 0.01}
    processor = LogitsProcessor(7, suppressed_token_ids=[PAD, UNK, BOS], whitespace_token_ids=[6])
    model = BigramModel(dict.fromkeys(range(7), row))
    (hypotheses,) = beam_search(model, SOURCE[:1], [9], processor, 3)
    for hypothesis in hypotheses:
        assert {6} != set(hypothesis.tokens) <= {4, 5, 6}
        assert hypothesis.tokens


@pytest.mark.parametrize(
    "shape", [(1, 1, 7), (3, 1, 4000), (9, 5, 4001), (64, 2, 1000), (40, 5, 331)]
)
@pytest.mark.parametrize("n", [1, 2, 10])
def test_select_top_candidates_equals_full_sort(shape, n):
    torch.manual_seed(0)
    cumulative_log_probs = torch.randn(shape[:2]).double()
    scores = torch.randn(shape).double()
    scores[0, 0, -1] = 9  # the last token must be selectable
    expected, index = (cumulative_log_probs[:, :, None] + scores).flatten(1).sort(descending=True)
    actual, beam_indices, tokens = map(
        torch.tensor, select_top_candidates(cumulative_log_probs.numpy(), scores, n)
    )
    assert torch.equal(actual, expected[:, :n])
    assert torch.equal(beam_indices * shape[2] + tokens, index[:, :n])
