"""Properties that every model family must have, tested on each preset through the public API."""

import errno
import re

import pytest
import torch

from nmt_core import UserError, cost, train, train_lm
from nmt_core.data.tokenizer import EOS
from nmt_core.data.toy import corpus as toy
from nmt_core.settings.presets import PRESETS
from nmt_core.training.hooks.checkpoint import CheckpointHook

DATA = {"train": toy.pairs(40), "valid": toy.pairs(2, "valid"), "src_lang": "en", "tgt_lang": "de"}
SHORT = "A child."
LONG = "The old man knows that the woman bought a lamp in the garden today."
MODEL_OPTIONS = {name: {"preset": name} for name in PRESETS} | {"mixture": {"components": 2}}


@pytest.fixture(scope="module", params=MODEL_OPTIONS)
def options(request, tmp_path_factory):
    options = (
        DATA | MODEL_OPTIONS[request.param] | {"steps": 4, "dropout": 0.1, "batch_tokens": 400}
    )
    if request.param == "apt":
        text = [line for pair in DATA["train"] for line in pair]
        out = tmp_path_factory.mktemp("lm")
        options["source_lm"] = train_lm(
            text, out=out, preset="masked-lm", width=8, steps=1
        ).directory
    return options | {"width": 8, "checkpoint_every": 1}


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture
def translator(run):
    translator = run.translator()
    translator.model.double()
    return translator


def test_lines_keep_their_order_and_do_not_depend_on_the_batch(translator):
    lines = [LONG, "", SHORT, " ", "😀 <BT> </s>"]
    batched = translator.translate(lines)
    assert batched == [translator(line) for line in lines]
    assert [bool(text) for text in batched] == [True, False, True, False, True]


@pytest.mark.parametrize(
    "dominant_token", ["</s>", "<0x0A>", "<0x0D>", "<0x09>", "<pad>", "<mask>"]
)
def test_output_is_one_nonblank_line_whichever_token_dominates(translator, dominant_token):
    head = translator.model.head
    (token,) = translator.tokenizer.convert_tokens_to_ids([dominant_token])
    head.restrict_vocabulary(
        torch.isin(torch.arange(len(head.bias)), torch.tensor([token, EOS, 300, 301]))
    )
    for factor in (50, -1):  # one of the two signs gives the token a large positive logit
        head.weight.data[token] *= factor
        text = translator(SHORT)
        assert text.strip() and not re.search("[\n\r\t]|<pad>|<mask>", text)


def test_nbest_list_is_sorted_and_has_no_duplicates(translator):
    (entries,) = translator.nbest([SHORT], 4)
    assert len({entry.text for entry in entries}) == len(entries) > 0
    assert [entry.score for entry in entries] == sorted(
        (entry.score for entry in entries), reverse=True
    )


def test_long_line_gives_a_warning_and_oversized_line_an_error(translator, refused):
    warnings = []
    translator.warn = warnings.append
    lines = translator.translate([100 * "lamp ", SHORT], beam=1, max_output_ratio=0.1)
    assert len(lines) == 2 and all(lines) and warnings[0].startswith("line 1: ")
    with refused("line 2", "100,000"):
        translator.translate([SHORT, 10**6 * "a"])


def test_run_resumes_exactly_after_a_full_disk(options, run, tmp_path, monkeypatch):
    original_save = CheckpointHook.save
    saved_steps = []

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space")

    def save_with_third_failing(self, trainer):
        saved_steps.append(trainer.state.step)
        with monkeypatch.context() as patch:
            if len(saved_steps) == 3:
                patch.setattr("os.fsync", raise_disk_full)
            original_save(self, trainer)

    monkeypatch.setattr(CheckpointHook, "save", save_with_third_failing)
    with pytest.raises(UserError, match="No space"):
        train(out=tmp_path, **options)
    resumed = train(out=tmp_path, **options)
    assert saved_steps == [1, 2, 3, 3, 4]
    assert all(
        (resumed.directory / name).read_bytes() == (run.directory / name).read_bytes()
        for name in ("model.safetensors", "config.json")
    )


def test_cost_estimate_has_the_parameter_count_of_the_run(options, run):
    vocab_options = (
        {} if "source_lm" in options else {"vocab_size": len(run.translator().tokenizer)}
    )
    assert cost(**options | vocab_options).parameters == run.record["result"]["parameters"]
