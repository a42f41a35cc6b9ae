import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core import Translator
from nmt_core.data.toy import corpus as toy
from nmt_core.inference.ensemble import Ensemble
from nmt_core.models.serialization import ModelBundle
from nmt_core.search.beam import beam_search
from nmt_core.search.logits_processor import LogitsProcessor

LINES = [english for english, _ in toy.pairs(20, "test")]


class ConstantModel(nn.Module):
    def __init__(self, *probs):
        super().__init__()
        self.probs = torch.tensor([[probs]])

    def step(self, state, tokens):
        return self.probs.log(), state


def test_ensemble_averages_probabilities():
    log_probs, _ = Ensemble([ConstantModel(0.9, 0.1), ConstantModel(0.5, 0.5)]).step([0, 0], None)
    assert_close(log_probs.exp(), torch.tensor([[[0.7, 0.3]]]))


def test_ensemble_of_mixed_families_matches_teacher_forcing(tiny_model):
    members = [tiny_model(), tiny_model(seed=1, family="luong"), tiny_model(seed=2, width=8)]
    source = torch.tensor([[5, 6, 7, 3], [8, 3, 0, 0]])
    hypothesis_lists = beam_search(
        Ensemble(members), source, [6, 3], LogitsProcessor(20, [0, 1, 2], []), 3, 0.0
    )
    for row, hypotheses in zip(source, hypothesis_lists, strict=True):
        for tokens, score, *_ in hypotheses:
            decoder_input_ids, labels = torch.tensor([[2, *tokens]]), torch.tensor([[*tokens, 3]])
            probs = (
                sum(model.head(model(row[None], decoder_input_ids)).exp() for model in members) / 3
            )
            assert score == pytest.approx(probs.gather(2, labels[..., None]).log().sum().item())


def test_ensemble_of_identical_members_equals_one_member(trained):
    single = Translator.load([trained.directory]).nbest(LINES, 2)
    ensemble = Translator.load([trained.directory] * 3).nbest(LINES, 2)
    for expected, actual in zip(single, ensemble, strict=True):
        assert [entry[:2] for entry in actual] == [
            (text, pytest.approx(score, abs=1e-5)) for text, score, _ in expected
        ]


def test_load_rejects_incompatible_members_by_name(trained, refused):
    with refused(trained.directory, "en-de", "vocabularies differ"):
        Translator.load([trained.directory, "en-de"])
    with refused("de-en", "en-de", "languages differ"):
        Translator.load(["de-en", "en-de"])
    with refused("at least one"):
        Translator.load([])
    with refused("--attention", "is an ensemble"):
        Translator.load(["en-de", "en-de"]).attention("A man.")


def test_load_rejects_different_vocabulary_of_equal_size(trained, tmp_path, refused):
    bundle = ModelBundle.load(shutil.copytree(trained.directory, tmp_path / "other"))
    tokenizer = bundle.text.tokenizer
    other = type(tokenizer)(tokenizer.model.replace(b"Mann", b"Mqnn"))
    assert len(other) == len(tokenizer)
    replace(bundle, text=replace(bundle.text, tokenizer=other)).save(tmp_path / "other")
    with refused(trained.directory, tmp_path / "other", "vocabularies differ"):
        Translator.load([trained.directory, tmp_path / "other"])
