from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
import torch

from nmt_core import Translator
from nmt_core.data.tokenizer import BOS, EOS, MASK
from nmt_core.inference.reranking import Reranker, get_feature_name
from nmt_core.inference.scoring import score_pairs, score_texts
from nmt_core.models.registry import FAMILIES, get_model_family
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.search.mbr import compute_expected_utility
from nmt_core.settings.features import Feature
from nmt_core.settings.search import build_search_settings

LINES = ["The man sees a book.", "A friendly girl has bought the old lamp, because we help."]
SEARCH_OPTIONS = {"max_output_ratio": 0.0}
SCORING_FAMILIES = [
    family
    for family in FAMILIES
    if {Feature.TRANSLATION, Feature.CANDIDATE_SCORING} <= get_model_family(family)[0].features
]


@pytest.fixture
def build_bundle(tiny_model, subwords):
    def build_tiny_bundle(
        family="transformer", languages=("en", "de"), right_to_left=False, seed=0
    ):
        model = tiny_model(len(subwords), seed, family)
        return ModelBundle(model, TextConfig(subwords, *languages, 9, right_to_left))

    return build_tiny_bundle


def compute_log_prob(model, source, target):
    hidden = model(torch.tensor([[*source, EOS]]), torch.tensor([[BOS, *target]]))[0]
    return model.head(hidden)[range(len(target) + 1), [*target, EOS]].sum().item()


@pytest.mark.parametrize("family", SCORING_FAMILIES)
def test_score_pairs_encodes_each_source_once(tiny_model, family):
    model = tiny_model(family=family)
    encoded_row_counts = []
    lists = [([9, 10], [[11], [12, 13, 14], []]), ([15], [[9, 9]]), ([12, 9, 9], [[9], [10], [11]])]
    pairs = [(x, y) for x, targets in lists for y in targets]
    expected = [compute_log_prob(model, *pair) for pair in pairs]
    model.source_embedding.register_forward_pre_hook(
        lambda _, inputs: encoded_row_counts.append(len(inputs[0]))
    )
    assert [likelihood.log_prob for likelihood in score_pairs(model, pairs, 64)] == pytest.approx(
        expected
    )
    assert sum(encoded_row_counts) == 3


def test_causal_lm_score_matches_scoring_each_prefix(tiny_model):
    model = tiny_model(family="transformer-lm")
    texts = [[9, 10, 11, 12], [13], []]
    for text, (log_prob, token_count) in zip(texts, score_texts(model, texts), strict=True):
        prefixes = (torch.tensor([[BOS, *text[:t]]]) for t in range(token_count))
        steps = [
            model.head(model.extract_features(prefix)[0, -1])[y]
            for prefix, y in zip(prefixes, [*text, EOS], strict=True)
        ]
        assert log_prob == pytest.approx(sum(steps).item())


def test_masked_lm_score_masks_one_token_at_a_time(tiny_model):
    model = tiny_model(family="masked-lm")
    texts = [[9, 10, 11, 12], [13], [14] * 70]
    for text, likelihood in zip(texts, score_texts(model, texts), strict=True):
        labels = [*text, EOS]
        total = 0
        for t, y in enumerate(labels):
            hidden = model.extract_features(torch.tensor([[*labels[:t], MASK, *labels[t + 1 :]]]))
            total += model.head(hidden[0, t])[y].item()
        assert likelihood == (pytest.approx(total), len(labels))
    first, second = (model.extract_features(torch.tensor([[MASK, y]]))[0, 0] for y in (9, 10))
    assert not torch.allclose(first, second)


def test_reranker_features_match_teacher_forcing(build_bundle, subwords):
    forward = build_bundle()
    reverse_pair = ("de", "en")
    scorers = [
        build_bundle(right_to_left=True, seed=1),
        build_bundle("luong", reverse_pair),
        build_bundle(languages=reverse_pair, right_to_left=True, seed=2),
        build_bundle("transformer-lm", ("de", "de")),
    ]
    scorers_by_feature = {
        get_feature_name(scorer, forward.text, ""): [scorer] for scorer in scorers
    }
    reranker = Reranker(Translator.from_bundle(forward).engine, forward.text, scorers_by_feature, 3)
    assert reranker.feature_names == [
        "search",
        "forward R2L",
        "backward",
        "backward R2L",
        "LM",
        "length",
    ]
    for line, candidates in zip(LINES, reranker.generate_line_candidates(LINES), strict=True):
        for hypothesis, text, features in zip(*candidates, strict=True):
            x, y = subwords.encode([line, text])
            sides = [(x[::-1], y[::-1]), (y, x), (y[::-1], x[::-1]), ([], y)]
            expected = [
                compute_log_prob(scorer.model, source, target) / (len(target) + 1)
                for scorer, (source, target) in zip(scorers, sides, strict=True)
            ]
            assert features == pytest.approx(
                [hypothesis.score, *expected, len(hypothesis.tokens) / len(x)]
            )


def test_reranking_depends_on_weights_but_not_their_scale(build_bundle):
    forward = build_bundle()
    translator = Translator.from_bundle(forward, quiet=True)
    reranker = Reranker(translator.engine, forward.text, {"forward": [build_bundle(seed=1)]}, 5)

    def translate(*weights, lines=LINES):
        engine = replace(reranker, weights=dict(zip(reranker.feature_names, weights, strict=True)))
        return Translator(engine, forward.text, quiet=True).translate(lines, **SEARCH_OPTIONS)

    lists = translator.nbest(LINES, 5, **SEARCH_OPTIONS)
    assert translate(1, 0, 0) == [entries[0].text for entries in lists]
    assert translate(-1, 0, 0) == [entries[-1].text for entries in lists]
    assert translate(1, 30, 2) == translate(0.5, 15, 1) != translate(1, 0, 0)
    assert translate(1, 1, 1, lines=["", " "]) == ["", ""]


def test_get_feature_name_rejects_other_languages(build_bundle, refused):
    for scorer in (build_bundle(languages=("fr", "de")), build_bundle("masked-lm", ("en", "en"))):
        with refused("other", "cannot score en-de"):
            get_feature_name(scorer, build_bundle().text, "other")


def test_right_to_left_model_reverses_source_and_target(build_bundle, subwords):
    translator = Translator.from_bundle(build_bundle(right_to_left=True), quiet=True)
    x, y = subwords.encode(LINES)
    assert translator.score(LINES[:1], LINES[1:])[0].log_prob == pytest.approx(
        compute_log_prob(translator.model, x[::-1], y[::-1])
    )
    ids = torch.tensor([[*x[::-1], EOS]]), torch.tensor([[BOS, *y[::-1]]])
    weights = translator.model.compute_cross_attention(*ids)[0, ..., :-1, :-1].flip(-1, -2).detach()
    assert translator.attention(*LINES).weights[..., :-1, :-1] == pytest.approx(weights.numpy())


def test_mbr_with_exact_match_utility_selects_the_mode():
    utilities = compute_expected_utility([*"abcbab"], lambda texts: np.eye(len(texts)))
    assert utilities == pytest.approx({"a": 2 / 6, "b": 3 / 6, "c": 1 / 6})


def test_mbr_ranks_by_mean_chrf_with_candidate_as_hypothesis(trained):
    texts = ["a cat", "a cat sat on it", "a cat"]
    for text, utility in compute_expected_utility(texts).items():
        assert utility == pytest.approx(
            np.mean([sacrebleu.sentence_chrf(text, [y]).score for y in texts])
        )
    translator = trained.translator()
    (samples,) = translator.nbest(LINES[1:], 16, temperature=1.5)
    (ranked,) = translator.nbest(LINES[1:], 16, temperature=1.5, mbr=16)
    assert len(samples) == 16, "with repeats, their frequencies would count too"
    utilities = compute_expected_utility([entry.text for entry in samples])
    assert [entry.score for entry in ranked] == pytest.approx(sorted(utilities.values())[::-1])
    assert ranked[0].text == max(utilities, key=utilities.get)


def test_mbr_defaults_to_epsilon_sampling(refused):
    settings = build_search_settings({"mbr": 64})
    assert (settings.epsilon, settings.beam) == (0.02, 64)
    assert build_search_settings({"mbr": 64, "sample": True}).epsilon is None
    with refused("--beam"):
        build_search_settings({"mbr": 8, "beam": 4})
