"""Back-translated data, shared vocabularies, right-to-left and language models, and forgetting."""

import numpy as np
import pytest
import torch

from nmt_core import Translator, export, score, train, train_language_model
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.tokenizer import BT, EOS, MASK, PAD
from nmt_core.data.toy import corpus as toy
from nmt_core.inference.reranking import compute_mean_log_probs
from nmt_core.models.serialization import ModelBundle
from nmt_core.models.transformer_lm import MLM_PROBABILITY, mask_tokens

AUTHENTIC = toy.pairs(20)
VALID = toy.pairs(5, "valid")
SYNTHETIC = toy.pairs(60, "mono")
TINY = {"src_lang": "en", "tgt_lang": "de", "steps": 1, "width": 8}


@pytest.mark.parametrize(
    ("options", "copy_count"),
    [({}, 3), ({"upsample": 1, "tag": False}, 1), ({"right_to_left": True}, 3)],
)
def test_synthetic_sources_are_tagged_and_authentic_pairs_upsampled(tmp_path, options, copy_count):
    synthetic = [*SYNTHETIC, ("Something else.", VALID[0][1])]  # the last pair leaks a reference
    run = train(AUTHENTIC, VALID, synthetic=synthetic, out=tmp_path / "run", **TINY | options)
    data = PreprocessedCorpus.load(run.state_directory)
    assert list(data.iter_pairs()) == copy_count * AUTHENTIC + SYNTHETIC
    expected_tags = [False] * 20 * copy_count + [options.get("tag", True)] * 60
    assert [token_ids[0] == BT for token_ids in data.source] == expected_tags
    assert [token_ids.count(BT) for token_ids in data.source] == expected_tags
    if options.get("right_to_left"):
        (target_ids,) = data.tokenizer.encode([AUTHENTIC[0][1]])
        assert next(iter(data.target)) == [*reversed(target_ids), EOS]


def test_incompatible_options_are_refused(tmp_path, trained, refused):
    train(AUTHENTIC, VALID, synthetic=SYNTHETIC, out=tmp_path / "run", **TINY)
    with refused("--synthetic data differs"):
        train(AUTHENTIC, VALID, synthetic=SYNTHETIC[1:], out=tmp_path / "run", **TINY)
    for options, message in (
        ({"upsample": 2}, "without --synthetic"),
        ({"general": VALID}, "without --init"),
        ({"synthetic": SYNTHETIC, "teacher": trained.directory}, "--distil word"),
        ({"subwords": trained.directory, "vocab_size": 500}, "leave out --vocab-size"),
        ({"init": trained.directory, "right_to_left": True}, "direction"),
        ({"teacher": trained.directory, "distil": "word", "right_to_left": True}, "direction"),
    ):
        with refused(message):
            train(AUTHENTIC, VALID, out=tmp_path / "new", **TINY | options)
    assert not (tmp_path / "new").exists()


def test_ensemble_may_mix_families_but_not_directions(tmp_path, trained, refused):
    options = TINY | {"subwords": trained.directory}
    recurrent = train(AUTHENTIC, VALID, out=tmp_path / "a", preset="luong", **options)
    right_to_left = train(AUTHENTIC, VALID, out=tmp_path / "b", right_to_left=True, **options)
    ensemble = Translator.load([trained.directory, recurrent.directory])
    assert ensemble("The man sees a book.").startswith("Der Mann")
    with refused("right to left"):
        Translator.load([trained.directory, right_to_left.directory])


def test_right_to_left_model_outputs_text_in_reading_order(tmp_path):
    options = {"width": 48, "subword_type": "bpe", "valid_every": 250, "steps": 250}
    valid = [(german, english) for english, german in toy.pairs(40, "valid")]
    corpus = {"data": "toy", "valid": valid}
    run = train(src_lang="de", out=tmp_path / "run", right_to_left=True, **corpus | options)
    references, sources = zip(*toy.pairs(40, "test"), strict=True)
    hypotheses = run.translator().translate(sources, beam=1)
    assert score(hypotheses, references).bleu > 60
    exported = Translator.load(export(run.directory, tmp_path / "exported"))
    assert score(exported.translate(sources, beam=1), hypotheses).bleu > 90
    fine_tuned = train(init=run.directory, steps=1, out=tmp_path / "fine-tuned", **corpus)
    assert fine_tuned.record["result"]["bleu"] > 60
    assert "general" not in fine_tuned.record["result"]


def test_fine_tuning_reports_general_domain_bleu(tmp_path, trained):
    pairs = toy.pairs(200, domain="office")
    valid = toy.pairs(10, "valid", domain="office")
    options = {"init": trained.directory, "steps": 30, "learning_rate": 0.02}
    run = train(pairs, valid, out=tmp_path / "run", **options)
    forgetting = run.record["result"]["general"]
    assert forgetting["before"] == pytest.approx(trained.record["result"]["bleu"])
    sources, references = zip(*PreprocessedCorpus.load(trained.state_directory).valid, strict=True)
    expected_bleu = score(run.translator().translate(sources, beam=1), references).bleu
    assert forgetting["after"] == pytest.approx(expected_bleu)
    assert forgetting["interval"][1] < 0


def test_mask_tokens_follows_bert_proportions():
    torch.manual_seed(0)
    target = np.random.default_rng(0).integers(300, 9000, (400, 50))
    target[::2, 30:] = PAD
    batch = mask_tokens(TranslationBatch.collate(target, target))
    input_ids = batch.decoder_input_ids.flatten()
    original_ids = torch.from_numpy(target).flatten()
    selected_ids = input_ids[batch.label_indices]
    assert batch.labels.equal(original_ids[batch.label_indices])
    assert (input_ids == PAD).equal(original_ids == PAD)
    assert (input_ids != original_ids).sum() == (selected_ids != batch.labels).sum()
    assert batch.tokens / 16_000 == pytest.approx(MLM_PROBABILITY, abs=0.015)
    assert (selected_ids == MASK).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (selected_ids == batch.labels).float().mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("masked", [False, True])
def test_language_model_prefers_grammatical_word_order(tmp_path, file, masked, refused):
    text = file("text", "\ufeff" + "\r\n\r\n".join(toy.monolingual(1000, "en")))
    options = {"lang": "en", "masked": masked, "steps": 100, "width": 32, "subword_type": "bpe"}
    run = train_language_model(text, out=tmp_path / "lm", valid_every=100, **options)
    grammatical = [line for line, _ in toy.pairs(30, "test")]
    permuted = [
        " ".join([first, third, second, *rest])
        for first, second, third, *rest in map(str.split, grammatical)
    ]
    bundle = ModelBundle.load(run.directory)
    grammatical_scores = compute_mean_log_probs(bundle, grammatical, grammatical)
    permuted_scores = compute_mean_log_probs(bundle, permuted, permuted)
    assert np.mean(grammatical_scores > permuted_scores) > 0.85
    with refused("requires a translation model"):
        run.translator()
