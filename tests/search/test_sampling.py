from collections import Counter

import numpy as np
import pytest
import torch

from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.search.sampling import filter_top_k_top_p, sample_inverse_cdf, sample_translations
from nmt_core.settings.search import SearchSettings

PROBS = torch.tensor([0.15, 0.5, 0.0, 0.3, 0.05])
LINES = ["The man buys a car today.", "", "A child sees the book. The woman bought a lamp."] * 9


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, PROBS**2),
        ({"temperature": 0.001}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3, 0]),
        ({"top_k": 99}, PROBS),
        ({"top_p": 0.79}, [0, 5, 0, 3, 0]),
        ({"top_p": 0.81}, [15, 50, 0, 30, 0]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_p": 1}, PROBS),
        ({"epsilon": 0.1}, [15, 50, 0, 30, 0]),
        ({"epsilon": 0.9}, [0, 1, 0, 0, 0]),
        ({"epsilon": 0.1, "temperature": 0.5}, [0, 25, 0, 9, 0]),
    ],
    ids=str,
)
def test_filter_top_k_top_p_matches_worked_examples(options, expected):
    expected = torch.as_tensor(expected) / sum(expected)
    torch.testing.assert_close(filter_top_k_top_p(PROBS.log(), SearchSettings(**options)), expected)


def test_inverse_cdf_never_samples_zero_probability_token():
    probs = torch.tensor([0, 0.5, 0, 0.5, 0]).expand(1, 4, 5)
    uniform_samples = torch.tensor([[0, 0.4, 0.6, 1 - 2**-24]])
    assert sample_inverse_cdf(probs, uniform_samples).tolist() == [[3, 3, 1, 1]]


@pytest.mark.parametrize("family", ["transformer", "luong"])
@torch.no_grad()
def test_sample_frequencies_match_model_probabilities(tiny_model, family):
    model = tiny_model(6, family=family)
    source = torch.tensor([[4, 5, EOS]] * 6)
    generators = [np.random.default_rng(seed) for seed in range(6)]
    settings = SearchSettings(beam=1000, length_penalty=0)
    hypothesis_lists = sample_translations(
        model, source, [2] * 6, LogitsProcessor(6, [0, 1, 2], []), settings, generators
    )
    counts = Counter(
        (tuple(h.tokens), round(h.score, 6)) for samples in hypothesis_lists for h in samples
    )
    assert counts.total() == 6000
    for (tokens, score), count in counts.items():
        log_probs = model.head(model(source[:1], torch.tensor([[BOS, *tokens]])))[0]
        steps = list(zip(log_probs, [*tokens, EOS], [[4, 5], [3, 4, 5], [3]], strict=False))
        assert score == pytest.approx(sum(row[token].item() for row, token, _ in steps), abs=1e-5)
        probability = np.prod(
            [row[token].exp() / row[allowed_ids].exp().sum() for row, token, allowed_ids in steps]
        )
        assert count / 6000 == pytest.approx(probability, abs=0.02)


def test_samples_depend_on_seed_and_line_but_not_on_batch(trained):
    translator = trained.translator()
    samples = translator.translate(LINES, sample=True)
    assert samples == translator.translate(LINES, sample=True, batch_size=1)
    assert samples != translator.translate(LINES, sample=True, seed=2)
    assert len(set(samples[::3])) > 2 and set(samples[1::3]) == {""}
    assert translator.translate(LINES, top_k=1) == translator.translate(LINES, beam=1)


def test_sampling_rejects_invalid_options(trained, refused):
    translator = trained.translator()
    for options, message in (
        ({"top_p": 1.5}, "--top-p"),
        ({"temperature": 0}, "--temperature"),
        ({"sample": True, "beam": 4}, "no --beam"),
    ):
        with refused(message):
            translator("a", **options)
