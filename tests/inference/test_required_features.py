"""Unsupported uses of a model are refused before any input is read, and the error names it."""

from pathlib import Path

import pytest

from nmt_core import Translator, rerank, translate_file

MODELS = Path(__file__).parents[1] / "formats/release-0.2.0/models"


class UnreadableLines:
    def __iter__(self):
        raise AssertionError("the input was read")


@pytest.mark.parametrize("family", ["nat", "sat", "rnn-fixed", "cs-nmt"])
def test_stream_attention_requires_its_feature_at_the_call(refused, family):
    translator = Translator.load(MODELS / family, "cpu")
    with refused("--attention", MODELS / family, f"family={family!r}"):
        translator.stream_attention(UnreadableLines())


@pytest.mark.parametrize("method", ["score", "stream_scores"])
def test_scoring_requires_its_feature_at_the_call(refused, method):
    translator = Translator.load(MODELS / "cmlm", "cpu")
    with refused("--given", MODELS / "cmlm"):
        getattr(translator, method)(UnreadableLines(), UnreadableLines())


def test_segments_requires_its_feature_and_valid_indices(refused):
    with refused("Translator.segments", MODELS / "sat"):
        Translator.load(MODELS / "sat", "cpu").segments("A man.")
    with refused("segment index 99", "from 0 to"):
        Translator.load(MODELS / "recoversat", "cpu").segments("A man.", {99: "a"})


@pytest.mark.parametrize("family", ["nat", "cs-nmt"])
def test_ensembling_and_rescoring_name_the_unsupported_model(refused, family):
    with refused("ensembling", MODELS / family):
        Translator.load([MODELS / "transformer", MODELS / family], "cpu")
    with refused("--rescore", MODELS / family):
        Translator.load(MODELS / "transformer", "cpu", rescore=MODELS / family)


def test_document_model_is_refused_before_files_are_read(refused, tmp_path):
    model = MODELS / "cs-nmt"
    with refused("reranking", model):
        rerank(model, MODELS / "transformer", tmp_path / "absent", tmp_path / "out", device="cpu")
    with refused("--output", model):
        translate_file(model, tmp_path / "absent", tmp_path / "out", device="cpu")
    assert not any(tmp_path.iterdir())
