"""Translation models that use pre-trained language models or word vectors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nmt_core import Translator, adopt_words, export, train, train_lm
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.toy import corpus as toy
from nmt_core.losses.distillation import Teacher
from nmt_core.models.serialization import ModelBundle

CORPUS = {
    "train": toy.pairs(100),
    "valid": toy.pairs(5, "valid"),
    "src_lang": "en",
    "tgt_lang": "de",
}
SOURCE = torch.tensor([[5, 6, 7, 3], [9, 3, 0, 0]])
DECODER_INPUT_IDS = torch.tensor([[2, 11], [2, 14]])


@pytest.fixture(scope="module")
def lm_paths(tmp_path_factory, trained):
    def train_tiny_lm(language, preset):
        options = {"subwords": trained.directory, "width": 16, "layers": 2, "steps": 10}
        out = tmp_path_factory.mktemp(language)
        return train_lm(toy.monolingual(100, language), out=out, preset=preset, **options).directory

    return {
        "source_lm": train_tiny_lm("en", "masked-lm"),
        "target_lm": train_tiny_lm("de", "transformer-lm"),
    }


def zero_parameters(module):
    for parameter in module.parameters():
        parameter.data.zero_()


@pytest.mark.parametrize("masked", [True, False])
def test_apt_with_zero_adapters_equals_transformer(tiny_model, masked):
    apt = tiny_model(family="apt", fused=2, fused_masked=masked)
    transformer = tiny_model()
    transformer.load_state_dict(apt.state_dict(), strict=False)
    expected = transformer(SOURCE, DECODER_INPUT_IDS)
    unpadded_output = apt(SOURCE[1:, :2], DECODER_INPUT_IDS[1:])
    assert_close(apt(SOURCE, DECODER_INPUT_IDS)[1], unpadded_output[0])
    assert not apt(SOURCE, DECODER_INPUT_IDS).allclose(expected)
    for adapter in apt.adapters:
        zero_parameters(adapter[-1])
    assert_close(apt(SOURCE, DECODER_INPUT_IDS), expected)
    assert not any(module.training for module in apt.train().source_lm.modules())


@pytest.mark.parametrize("family", ["transformer-lm", "masked-lm"])
def test_teacher_state_is_independent_of_the_predicted_token(tiny_model, family):
    teacher = Teacher(tiny_model(family=family), 1.0).model
    target = np.arange(8, 18)[None]
    changed_target = np.where(target == 16, 9, target)  # at position 8
    states = teacher.compute_target_states(TranslationBatch.collate(target, target))
    changed_batch = TranslationBatch.collate(changed_target, changed_target)
    changed_states = teacher.compute_target_states(changed_batch)
    assert_close(states[8], changed_states[8])
    assert not states[9].allclose(changed_states[9])


def test_apt_freezes_and_saves_its_source_lm(tmp_path, lm_paths, refused):
    run = train(**CORPUS, **lm_paths, out=tmp_path / "run", preset="apt", steps=5, dropout=0.1)
    translator = run.translator()
    source_lm = ModelBundle.load(lm_paths["source_lm"]).model
    assert_close(translator.model.source_lm.state_dict(), source_lm.state_dict(), rtol=0, atol=0)
    assert translator.model.adapters[0][-1].weight.any()
    assert translator("A child sees the book.")
    with refused("CTranslate2"):
        export(run.directory, tmp_path / "exported")


def test_transformer_is_initialized_from_both_language_models(tmp_path, lm_paths):
    options = {"steps": 1, "learning_rate": 1e-12, "tie_embeddings": False}
    model = train(**CORPUS, **lm_paths, out=tmp_path, **options).translator().model
    source_lm = ModelBundle.load(lm_paths["source_lm"]).model
    target_lm = ModelBundle.load(lm_paths["target_lm"]).model
    source_ids = source_lm.head.active_token_ids[None, :6]
    target_ids = target_lm.head.active_token_ids[None, :6]
    encoder_states = model.encode(source_ids, source_lm.build_attention_mask(source_ids))
    assert_close(encoder_states, source_lm.extract_features(source_ids))
    for layer in model.decoder:
        zero_parameters(layer.cross_attention.out_proj)
    assert_close(model(source_ids, target_ids), target_lm.extract_features(target_ids))


def test_incompatible_pretraining_options_are_refused(tmp_path, lm_paths, refused, trained):
    for options, message in (
        ({"preset": "apt"}, "needs --source-lm"),
        (lm_paths | {"width": 32}, "needs --width 16"),
        (lm_paths | {"preset": "luong"}, "requires a Transformer or APT"),
        ({"source_lm": trained.directory}, "requires a subword language model"),
        ({"components": 2, "preset": "nat"}, "--components"),
    ):
        with refused(message):
            train(**CORPUS, out=tmp_path, steps=1, **options)


def test_adopt_words_changes_only_embeddings_of_unseen_tokens(tmp_path, trained):
    pairs = toy.pairs(60)
    corpus = CORPUS | {"train": pairs}
    run = train(**corpus, out=tmp_path / "run", subwords=trained.directory, steps=2)
    tokenizer = run.translator().tokenizer
    tokenized_lines = [
        " ".join(tokenizer.convert_ids_to_tokens(token_ids))
        for token_ids in tokenizer.encode(toy.monolingual(500, "en"))
    ]
    options = {"preset": "skip-gram", "width": 8, "steps": 5}
    vectors = train_lm(tokenized_lines, out=tmp_path / "vectors", **options)
    adopted = adopt_words(run.directory, vectors.directory, tmp_path / "out", steps=5)
    old_embeddings = Translator.load(run.directory).model.head.weight
    new_embeddings = Translator.load(adopted).model.head.weight
    changed_ids = set((old_embeddings != new_embeddings).any(dim=1).nonzero().flatten().tolist())
    sentences = [sentence for pair in pairs for sentence in pair]
    seen_ids = {token_id for token_ids in tokenizer.encode(sentences) for token_id in token_ids}
    assert changed_ids
    assert changed_ids.isdisjoint(seen_ids)
