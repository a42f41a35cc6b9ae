import math

import pytest
import torch
from torch.testing import assert_close

from nmt_core.inference import lm_evaluation
from nmt_core.models.word2vec import CBOW, SkipGram
from nmt_core.models.word_model import LayerMix, WordLanguageModel
from nmt_core.settings.word_lm import EvaluationSettings, Word2VecSettings, WordLMSettings
from nmt_core.settings.word_lm_presets import WordLMRunSettings, resolve_lm_settings

TEXT = torch.randint(12, (1, 151), generator=torch.Generator().manual_seed(0))


def build_model(**options):
    torch.manual_seed(0)
    model = WordLanguageModel(WordLMSettings(width=8, **options), 12).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def score_text(model, text=TEXT, **options):
    mean_squares = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    return lm_evaluation.compute_log_probs(model, mean_squares, text, EvaluationSettings(**options))


@pytest.mark.parametrize(
    ("preset", "parameter_count"),
    [
        ("zaremba-small", 4_653_200),
        ("zaremba-medium", 19_780_400),
        ("zaremba-large", 66_034_000),
        ("awd-lstm", 24_221_600),
        ("mos", 21_500_620),
        ("doc", 22_849_120),
    ],
)
def test_paper_preset_has_published_parameter_count(preset, parameter_count):
    settings = WordLMRunSettings.from_values(preset, resolve_lm_settings(preset, 929_589, 1e11, {}))
    with torch.device("meta"):
        model = WordLanguageModel(settings.model, 10_000)
    assert model.count_parameters() == parameter_count


def test_uniform_model_has_perplexity_equal_to_vocab_size():
    model = build_model()
    model.head.weight.data.zero_()
    model.head.bias.data.zero_()
    assert (-score_text(model).mean()).exp().item() == pytest.approx(12)


def test_embedding_dropout_masks_every_occurrence_of_a_word():
    model = build_model(word_dropout=0.5).train()
    is_dropped = (model.embed_words(TEXT) == 0).all(dim=2)
    assert set(TEXT[is_dropped].tolist()).isdisjoint(TEXT[~is_dropped].tolist())
    assert 0 < is_dropped.sum() < 151


def test_tied_embedding_gradient_is_sum_of_untied_gradients():
    tied, untied = build_model(), build_model(tie_embeddings=False)
    untied.load_state_dict(tied.state_dict())
    for model in (tied, untied):
        next(model.iter_bptt_log_probs(TEXT))[0].sum().backward()
    expected = untied.embed_tokens.weight.grad + untied.head.weight.grad
    assert_close(tied.embed_tokens.weight.grad, expected)


def test_gate_of_one_matches_base_model_and_gate_of_zero_is_uniform():
    base, gated = build_model(), build_model(gate=4, output_dropout=0.5)
    gated.init_from_model(base)
    assert all(p.requires_grad == ("gate" in name) for name, p in gated.named_parameters())
    uniform_log_probs = torch.full((150,), -math.log(12)).double()
    for bias, expected in ((100, score_text(base)), (-100, uniform_log_probs)):
        gated.gate[2].bias.data.fill_(bias)
        assert_close(gated.train().score_streams(TEXT), expected)


def test_init_from_model_rejects_missing_weights_other_than_gate():
    with pytest.raises(RuntimeError, match="Missing key"):
        build_model(layers=2, gate=4).init_from_model(build_model())


def test_elmo_directions_are_causal_and_layer_mix_starts_as_mean():
    model = build_model(bidirectional=True, layers=2)
    input_ids = TEXT[:, :9]
    features = model.features(input_ids)
    perturbed_ids = input_ids.index_fill(1, torch.tensor(4), 11 - input_ids[0, 4])
    is_changed = features != model.features(perturbed_ids)
    forward, backward = is_changed[1:, 0].unflatten(2, (2, 8)).any(dim=3).any(dim=0).T.tolist()
    assert forward == 4 * [False] + 5 * [True]
    assert backward == 5 * [True] + 4 * [False]
    assert_close(LayerMix(3).double()(features), features.mean(dim=0))


def test_mc_dropout_averages_probabilities_of_stochastic_passes():
    assert_close(score_text(build_model(), samples=3), score_text(build_model()))
    model = build_model(output_dropout=0.5)
    torch.manual_seed(0)
    passes = torch.stack([model.train().score_streams(TEXT) for _ in range(3)])
    assert_close(score_text(model.eval(), samples=3), passes.exp().mean(dim=0).log())


def test_cache_with_zero_sharpness_is_unigram_cache():
    static_probs = score_text(build_model()).exp()
    labels = TEXT[0, 1:].tolist()
    histories = [labels[max(0, i - 70) : i] for i in range(1, 150)]
    cache_probs = [
        history.count(label) / len(history)
        for history, label in zip(histories, labels[1:], strict=True)
    ]
    mixed_probs = 0.75 * static_probs[1:] + 0.25 * torch.tensor(cache_probs)
    log_probs = score_text(build_model(), cache=70, cache_share=0.25, cache_sharpness=0.0)
    assert_close(log_probs.exp(), torch.cat([static_probs[:1], mixed_probs]))


@pytest.mark.parametrize(
    "options", [{"cache": 9}, {"dynamic": True}, {"cache": 9, "dynamic": True}]
)
def test_adaptation_is_normalized_and_causal(options):
    model = build_model()
    texts = [TEXT[:, :44].index_fill(1, torch.tensor(43), last_id) for last_id in range(12)]
    scores = [score_text(model, text, **options) for text in texts]
    assert sum(log_probs[-1].exp() for log_probs in scores).item() == pytest.approx(1)
    assert all(log_probs[:-1].equal(scores[0][:-1]) for log_probs in scores)


def test_dynamic_evaluation_matches_sgd_step_and_leaves_model_unchanged():
    model = build_model(output_dropout=0.5)
    static_log_probs = score_text(build_model())
    assert_close(score_text(model, dynamic=True, dynamic_rate=0.0), static_log_probs)
    dynamic_log_probs = score_text(model, dynamic=True, dynamic_rate=0.55)
    assert_close(score_text(model), static_log_probs)
    batches = model.iter_bptt_log_probs(TEXT, 20)
    first_log_probs, _ = next(batches)
    (-first_log_probs.mean()).backward()
    torch.optim.SGD(model.parameters(), 0.55 / (1 + lm_evaluation.DAMPING)).step()
    assert_close(dynamic_log_probs[:40], torch.cat([first_log_probs, next(batches)[0]]))


@pytest.mark.parametrize("model_class", [SkipGram, CBOW])
def test_word2vec_initial_loss_is_log_two_per_sample(model_class):
    model = model_class(Word2VecSettings(width=4, negatives=3, subsample=1.0), 12)
    assert model(TEXT).item() == pytest.approx(4 * math.log(2))


def test_context_mask_respects_radius_and_sentence_boundary():
    model = SkipGram(Word2VecSettings(radius=1, subsample=1.0), 12)
    mask = model.build_context_mask(torch.tensor([[5, 6, 7, 0, 8, 9]]))[0]
    assert mask.nonzero().tolist() == [[0, 1], [1, 0], [1, 2], [2, 1], [4, 5], [5, 4]]
