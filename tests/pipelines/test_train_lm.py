import json

import pytest
import safetensors.torch
from torch.testing import assert_close

from nmt_core import Hook, Translator, WordFolder, perplexity, train_lm
from nmt_core.data.toy import corpus as toy
from nmt_core.data.vocabulary import Vocabulary, tokenize_words
from nmt_core.settings.word_lm_presets import LM_AUTOSIZED_PRESETS, LM_PAPER_PRESETS
from nmt_core.training.hooks.checkpoint import CheckpointHook

TEXT = toy.monolingual(600, "de")
VALID = [german for _, german in toy.pairs(40, "valid")]
TINY = {"width": 16, "columns": 8, "window": 12}


def read_tensors(run):
    return safetensors.torch.load_file(run.directory / "model.safetensors")


@pytest.fixture(scope="module")
def lstm_run(tmp_path_factory):
    return train_lm(TEXT, VALID, out=tmp_path_factory.mktemp("lm"), steps=150, **TINY)


@pytest.fixture(scope="module")
def unigram_run(tmp_path_factory):
    return train_lm(TEXT, VALID, out=tmp_path_factory.mktemp("kn"), preset="kneser-ney", order=1)


def test_vocabulary_sorts_by_frequency_and_maps_singletons_to_unk():
    vocabulary, token_ids = Vocabulary.from_words(tokenize_words(["b a a", "", "c a b"]), 99)
    assert vocabulary.words == ["<eos>", "<unk>", "a", "b"]
    assert token_ids.tolist() == [3, 2, 2, 0, 1, 2, 3, 0]
    assert Vocabulary.from_words(tokenize_words(["b <unk> a"]), 99)[0].words[2:] == ["b", "a"]


def test_tokenize_words_normalizes_to_nfc():
    assert list(tokenize_words(["Tu\u0308r zu"])) == ["Tür", "zu", "<eos>"]


@pytest.mark.parametrize("preset", [*LM_AUTOSIZED_PRESETS, *LM_PAPER_PRESETS])
def test_preset_learns_and_saved_model_reproduces_validation(tmp_path, unigram_run, preset):
    options = dict(TINY)
    max_ratio = 0.7
    if paper_values := LM_PAPER_PRESETS.get(preset):
        options |= {name: 16 for name in ("hidden", "top") if name in paper_values}
        options |= {"learning_rate": 10.0, "clip": 0.5}
        if "top" in paper_values:
            options["components"] = 2
        max_ratio = 1.3
    run = train_lm(TEXT, VALID, out=tmp_path, preset=preset, steps=120, **options)
    actual = perplexity(run.directory, VALID).perplexity
    assert actual == pytest.approx(run.record["result"]["perplexity"], rel=1e-4)
    assert actual < max_ratio * unigram_run.record["result"]["perplexity"]


def test_interrupted_run_resumes_to_identical_weights(tmp_path, monkeypatch):
    options = TINY | {"steps": 90, "checkpoint_every": 30, "valid_every": 5}
    options |= {"frage": 0.1, "asgd": "triggered", "asgd_patience": 1, "learning_rate": 0.3}
    options |= {"weight_dropout": 0.3, "ar": 1.0, "schedule": "constant", "variable_window": True}
    uninterrupted = train_lm(TEXT, VALID, out=tmp_path / "a", **options)
    assert next(entry["step"] for entry in uninterrupted.log() if entry.get("averaged")) < 60
    save_checkpoint = CheckpointHook.save

    def save_and_interrupt(self, trainer):
        save_checkpoint(self, trainer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointHook, "save", save_and_interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                train_lm(TEXT, VALID, out=tmp_path / "b", **options)
    resumed = train_lm(TEXT, VALID, out=tmp_path / "b", **options)
    assert_close(read_tensors(resumed), read_tensors(uninterrupted), rtol=0, atol=0)


def test_custom_objective_and_hook_keep_validation_and_logging(tmp_path):
    steps = []

    class StepRecorder(Hook):
        def on_step_end(self, trainer):
            steps.append(trainer.state.step)

    def compute_zero_loss(model, batch):
        return 0 * model(batch.inputs).hidden.sum()

    options = TINY | {"steps": 4, "valid_every": 2, "weight_decay": 0.0}
    run = train_lm(
        TEXT, VALID, out=tmp_path, objective=compute_zero_loss, hooks=[StepRecorder()], **options
    )
    assert steps == [1, 2, 3, 4]
    first, last = [entry["valid"]["perplexity"] for entry in run.log() if "valid" in entry]
    assert first == last == pytest.approx(perplexity(run, VALID).perplexity, rel=1e-4)


def test_fine_tuning_keeps_initial_model_if_it_validates_best(tmp_path, lstm_run):
    options = {"steps": 20, "columns": 8, "window": 12, "asgd": "now", "learning_rate": 5.0}
    diverged = train_lm(TEXT, VALID, out=tmp_path, init=lstm_run, **options)
    assert perplexity(diverged, VALID).perplexity == perplexity(lstm_run, VALID).perplexity


def test_gate_training_freezes_base_model(tmp_path, lstm_run):
    options = {"steps": 20, "columns": 8, "window": 12, "gate": 4}
    gated = read_tensors(train_lm(TEXT, VALID, out=tmp_path, init=lstm_run, **options))
    base = read_tensors(lstm_run)
    assert all(gated[name].equal(base[name]) for name in base if not name.startswith("mean_square"))


def test_ensemble_perplexity_is_below_geometric_mean(lstm_run, unigram_run):
    lstm = perplexity(lstm_run, VALID).perplexity
    unigram = perplexity(unigram_run, VALID).perplexity
    assert perplexity([lstm_run, lstm_run], VALID).perplexity == pytest.approx(lstm)
    assert perplexity([lstm_run, unigram_run], VALID).perplexity < (lstm * unigram) ** 0.5


@pytest.mark.parametrize("options", [{"dynamic": True}, {"cache": 200}])
def test_adaptation_lowers_out_of_domain_perplexity(lstm_run, options):
    text = toy.monolingual(100, "de", domain="office")
    static = perplexity(lstm_run, text)
    assert perplexity(lstm_run, text, **options).ratio_interval(static)[1] < 1


@pytest.mark.parametrize("preset", ["skip-gram", "cbow"])
def test_words_with_same_context_are_nearest_neighbors(tmp_path, refused, preset):
    text = 200 * [
        "the cat purrs loudly",
        "the dog purrs loudly",
        "a red car stops",
        "a blue car stops",
    ]
    run = train_lm(text, out=tmp_path, preset=preset, steps=150, subsample=1.0, radius=2, **TINY)
    embeddings = WordFolder.load(run.directory)
    assert embeddings.nearest("cat", n=1) + embeddings.nearest("red", n=1) == ["dog", "blue"]
    with refused("requires a language model", preset):
        perplexity(run, text)


def test_cli_accepts_bom_crlf_and_blank_lines(nmt, file, tmp_path, unigram_run):
    train_path = file("TEXT.TXT", "\ufeff" + "\r\n\r\n".join(TEXT))
    valid_path = file("valid", "\n".join(VALID))
    out = tmp_path / "out"
    arguments = "--train", train_path, "--valid", valid_path, "--out", out, "--preset", "kneser-ney"
    assert nmt("lm", "train", *arguments, "--order", 1).returncode == 0
    result = json.loads(nmt("lm", "eval", out, valid_path, "--json").stdout)
    assert result["perplexity"] == unigram_run.record["result"]["perplexity"]


def test_cli_trains_transformer_lm_for_one_epoch(nmt, file, tmp_path):
    out = tmp_path / "out"
    arguments = "--train", file("text.txt", "\n".join(TEXT)), "--out", out, "--width", 16
    process = nmt(
        "lm", "train", *arguments, "--preset", "transformer-lm", "--epochs", 1, "--layers", 1
    )
    assert process.returncode == 0, process.stderr
    record = json.loads((out / "run.json").read_text())
    assert record["settings"]["encoder_layers"] == 1
    assert record["result"]["epochs"] == pytest.approx(1, abs=0.15)


def test_masked_lm_accepts_config_and_reports_pseudo_perplexity(file, tmp_path):
    config = file("lm.toml", "layers = 1\nepochs = 1\nwidth = 32\nbatch_tokens = 2048\n")
    run = train_lm(TEXT, VALID, out=tmp_path / "out", preset="masked-lm", config=config, width=16)
    expected = {"encoder_layers": 1, "width": 16, "batch_tokens": 2048}
    assert expected.items() <= run.record["settings"].items()
    assert run.record["result"]["epochs"] == 1
    result = perplexity(run.directory, ["", *VALID])
    assert result.kind == "pseudo-perplexity per subword"
    mean_log_prob = -result.losses.sum() / result.counts.sum()
    assert mean_log_prob == pytest.approx(run.record["result"]["log_prob"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": ["", " "]}, "no words"),
        ({"train": ["猫がいる。", "犬がいる。"]}, "spaces between words"),
        ({"train": ["a a"]}, "too few lines"),
        ({"data": "ptb"}, "either"),
        ({"preset": "kneser-ney", "steps": 5}, "has no --steps"),
        ({"preset": "kneser-ney", "hooks": [Hook()]}, "requires a neural word-level model"),
        ({"preset": "cbow", "init": "model"}, "--preset cbow has family='cbow'"),
        ({"preset": "transformer-lm", "window": 5}, "transformer-lm has no --window"),
        ({"preset": "masked-lm", "cell": "rhn"}, "only to word-level presets"),
        ({"subwords": "de-en"}, "has no --subwords"),
        ({"objective": print, "ar": 1.0, **TINY}, "--ar 1.0"),
        ({"order": 3}, "has no --order"),
        ({"epochs": 1, "steps": 5}, "only one"),
        ({"depth": 2}, "--cell rhn"),
        ({"gate": 4}, "--init"),
        ({"columns": 10**6}, "--columns"),
        ({"preset": "transformer-xl", "width": 30}, "--heads"),
        ({"widht": 3}, "did you mean 'width'"),
    ],
)
def test_train_lm_rejects_invalid_arguments(tmp_path, refused, options, message):
    with refused(message):
        train_lm(**{"train": TEXT} | options, out=tmp_path / "out")


def test_incompatible_models_are_rejected(tmp_path, refused, lstm_run, unigram_run):
    other_run = train_lm(TEXT[:99], out=tmp_path / "other", preset="kneser-ney")
    out = tmp_path / "out"
    for call, message in (
        (lambda: Translator.load(lstm_run), "nmt lm"),
        (lambda: perplexity("de-en", VALID), "requires a language model"),
        (lambda: perplexity([lstm_run, other_run], VALID), "vocabularies differ"),
        (lambda: perplexity(unigram_run, VALID, dynamic=True), "neural"),
        (lambda: perplexity(lstm_run, VALID, cache_share=0.5), "without --cache"),
        (lambda: WordFolder.load(unigram_run).vector("der"), "family='kneser-ney'"),
        (lambda: train_lm(TEXT, out=out, init=unigram_run), "family='kneser-ney'"),
        (lambda: train_lm(TEXT, out=out, init=lstm_run, width=8), "--width 8"),
        (lambda: train_lm(TEXT, out=out, init=lstm_run, vocab_size=9), "--vocab-size 9"),
        (lambda: train_lm(TEXT[1:], VALID, out=lstm_run, steps=150, **TINY), "--train data"),
    ):
        with refused(message):
            call()
