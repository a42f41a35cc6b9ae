"""Properties of every autoregressive model. Add each new family or variant to MODELS."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS, PAD
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.registry import FAMILIES
from nmt_core.models.serialization import (
    CONFIG_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    ModelBundle,
    TextConfig,
)
from nmt_core.search.beam import beam_search
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.features import Feature
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.trainer import Trainer

MODELS = [
    {"family": "transformer"},
    {"family": "transformer", "norm_position": "post", "positions": "learnt", "activation": "gelu"},
    {"family": "transformer", "positions": "relative", "norm": "rms"},
    {"family": "transformer", "positions": "rotary", "activation": "swiglu"},
    {"family": "rnn-fixed"},
    {"family": "bahdanau"},
    {"family": "bahdanau", "cell": "lstm", "residual": True},
    {"family": "luong", "cell": "lstm", "attention_score": "dot"},
    {"family": "luong", "attention_score": "general", "residual": True},
    {"family": "luong", "attention_score": "concat", "input_feeding": False},
    {"family": "deeplau", "cell": "lau"},
    {"family": "transformer", "components": 2, "lower_components": 1, "sigsoftmax": True},
    {"family": "luong", "components": 2, "lower_components": 1},
    {"family": "apt", "fused": 2},
    {"family": "m-refnet", "anchors": 4},
    {"family": "b-refnet", "anchors": 3, "base": "deeplau", "cell": "lau"},
    {"family": "cs-nmt", "history": 1},
    {"family": "cc-nmt", "history": 1, "cell": "lstm"},
]
SOURCE = torch.tensor([[5, 6, 7, 8, 3], [9, 3, PAD, PAD, PAD], [4, 4, 3, PAD, PAD]])
DECODER_INPUT_IDS = torch.tensor([[2, 11, 12, 13], [2, 14, 15, 16], [2, 17, 18, 19]])


@pytest.fixture(params=MODELS, ids=lambda options: "-".join(map(str, options.values())))
def options(request):
    return request.param


@pytest.fixture
def model(tiny_model, options):
    return tiny_model(**options)


def test_every_autoregressive_family_is_listed():
    assert {options["family"] for options in MODELS} == {
        name
        for name, family in FAMILIES.items()
        if Feature.SAMPLING in family.settings_class.features
    }


def test_output_is_independent_of_padding_and_batch(model):
    assert_close(
        model(SOURCE, DECODER_INPUT_IDS)[1, :3],
        model(SOURCE[1:2, :2], DECODER_INPUT_IDS[1:2, :3])[0],
    )


def test_decoder_is_causal(model):
    before, after = (
        model(SOURCE, DECODER_INPUT_IDS),
        model(SOURCE, DECODER_INPUT_IDS.where(DECODER_INPUT_IDS != 12, 4)),
    )
    assert ((before - after).abs().amax(dim=2) > 1e-9)[0].tolist() == [False, False, True, True]


def test_output_depends_on_source_order(model):
    swapped = model(SOURCE[:1, [0, 2, 1, 3, 4]], DECODER_INPUT_IDS[:1])
    assert (model(SOURCE[:1], DECODER_INPUT_IDS[:1]) - swapped).abs().max() > 1e-6


@pytest.mark.parametrize("seed", range(2))
@torch.no_grad()
def test_stepwise_equals_teacher_forced_under_any_reordering(model, seed):
    torch.manual_seed(seed)
    state, source, prefixes = model.start(SOURCE), SOURCE, DECODER_INPUT_IDS[:, None, :1]
    for step in range(24):
        stepwise, state = model.step(state, prefixes[:, :, -1])
        beam = prefixes.size(1)
        hidden = model(source.repeat_interleave(beam, dim=0), prefixes.flatten(0, 1))
        assert_close(stepwise.flatten(0, 1), model.head(hidden[:, -1]))

        batch_indices = torch.arange(len(source))[1 if step in (3, 20) else 0 :]
        beam_indices = torch.randint(beam, (len(batch_indices), int(torch.randint(1, 4, ()))))
        state, source = model.reorder(state, batch_indices, beam_indices), source[batch_indices]
        next_tokens = torch.randint(4, 20, (*beam_indices.shape, 1))
        prefixes = torch.cat([prefixes[batch_indices[:, None], beam_indices], next_tokens], dim=2)


def test_attention_is_a_distribution_over_unpadded_source(model):
    if model.settings.family in ("rnn-fixed", "cs-nmt", "cc-nmt"):
        assert not model.settings.supports_feature(Feature.ATTENTION)
        return
    weights = model.compute_cross_attention(SOURCE, DECODER_INPUT_IDS)
    assert (len(weights), *weights.shape[3:]) == (3, 4, 5)
    assert_close(weights.sum(dim=-1), torch.ones(weights.shape[:-1]).double())
    assert not weights[1, ..., 2:].any()


def test_dropout_varies_in_training_only(tiny_model, options, model):
    skipped = {"component_dropout"}  # which is in the head
    if options["family"] == "b-refnet":
        skipped.add("weight_dropout")  # which it refuses
    dropout_names = {name for name in vars(model.settings) if name.endswith("dropout")} - skipped
    for dropout_model in (tiny_model(**options, **{name: 0.3}) for name in dropout_names):
        assert torch.equal(
            dropout_model(SOURCE, DECODER_INPUT_IDS), model(SOURCE, DECODER_INPUT_IDS)
        )
        dropout_model.train()
        assert not torch.equal(
            dropout_model(SOURCE, DECODER_INPUT_IDS), dropout_model(SOURCE, DECODER_INPUT_IDS)
        )


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_parameter_gets_a_gradient_even_after_a_search(tiny_model, options, dtype):
    model = tiny_model(**options, tie_embeddings=False).float()
    beam_search(model, SOURCE, [3] * 3, LogitsProcessor(20, [], []), beam_size=2)
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        loss = CrossEntropy()(
            model, TranslationBatch.collate(SOURCE.numpy(), DECODER_INPUT_IDS.numpy())
        )
    loss.backward()
    # These are frozen, or have separate losses and inputs.
    exempt_prefixes = ("source_lm.", "distillation_proj.", "decoder.adapter.")
    parameters = [p for name, p in model.named_parameters() if not name.startswith(exempt_prefixes)]
    assert all(p.grad.abs().max() < torch.inf for p in parameters)
    assert options["family"] in ("apt", "cs-nmt") or all(p.grad.any() for p in parameters)


@pytest.mark.parametrize("tie", [True, False])
def test_saving_and_loading_keeps_weights_and_ties(tmp_path, tiny_model, options, subwords, tie):
    model = tiny_model(len(subwords), **options, tie_embeddings=tie).float()
    ModelBundle(model, TextConfig(subwords, "de", "en", 30)).save(tmp_path)
    loaded = ModelBundle.load(tmp_path)
    assert torch.equal(loaded.model(SOURCE, DECODER_INPUT_IDS), model(SOURCE, DECODER_INPUT_IDS))
    assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.model.head.weight is loaded.model.source_embedding.embed_tokens.weight) == tie
    assert (loaded.model.head.weight is loaded.model.target_embedding.embed_tokens.weight) == tie
    assert loaded.model.settings == model.settings
    assert (loaded.text.src_lang, loaded.text.max_source_length) == ("de", 30)
    assert {path.name for path in tmp_path.iterdir()} == {CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE}


def test_model_learns_to_reverse_unseen_sentences(options):
    rng = np.random.default_rng(0)
    words = list({tuple(rng.integers(4, 12, rng.integers(2, 5))) for _ in range(3000)})
    unseen, words = words[:50], words[50:]
    source, target = (
        IndexedDataset.from_lists([[*w[::direction], EOS] for w in words]) for direction in (1, -1)
    )
    settings_class, build = FAMILIES[options["family"]]
    shape = {name: value for name, value in options.items() if name != "family"}
    shape |= {"feed_forward": 64} if options["family"] == "transformer" else {}
    torch.manual_seed(0)
    model = build(
        settings_class(width=32, encoder_layers=2, decoder_layers=1, dropout=0.0, **shape), 12
    )
    settings = TrainingSettings(steps=250, warmup=10, learning_rate=0.015)
    Trainer(
        model, CrossEntropy(), TranslationBatchIterator(source, target, 256, 256, 1), settings
    ).train()

    test_source = IndexedDataset.from_lists([[*w, EOS] for w in unseen]).pad_batch(np.arange(50))
    hypothesis_lists = beam_search(
        model.eval(),
        torch.from_numpy(test_source),
        [9] * 50,
        LogitsProcessor(12, [], []),
        beam_size=2,
    )
    assert (
        sum(
            best.tokens == [*w[::-1]]
            for (best, *_), w in zip(hypothesis_lists, unseen, strict=True)
        )
        >= 45
    )
