import pytest
from torch.testing import assert_close

from nmt_core import Translator, cost, plan_system, train, translate_file
from nmt_core.data.documents import DOCUMENT_BOUNDARY
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.toy import corpus as toy
from nmt_core.settings.presets import AUGMENTED_RNN_PRESETS
from nmt_core.training.hooks.checkpoint import CheckpointHook


def join_documents(documents):
    return [pair for document in documents for pair in (*document, DOCUMENT_BOUNDARY)]


TEXT = {
    "train": join_documents(toy.documents(40)),
    "valid": join_documents(toy.documents(2, "valid")),
}
TEXT |= {"src_lang": "en", "tgt_lang": "de", "batch_tokens": 256}


def load_weights(run):
    return run.translator().model.state_dict()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(**TEXT, out=tmp_path_factory.mktemp("base"), preset="bahdanau", width=16, steps=30)


@pytest.mark.parametrize(
    ("preset", "frozen"),
    [("m-refnet", ("encoder", "source_embedding", "head")), ("b-refnet", ""), ("cc-nmt", "")],
)
def test_frozen_parameters_do_not_change(tmp_path, base, preset, frozen):
    trained_weights = load_weights(
        train(**TEXT, out=tmp_path, preset=preset, init=base.directory, steps=10)
    )
    unchanged = {
        name for name, old in load_weights(base).items() if trained_weights[name].equal(old)
    }
    assert unchanged >= {name for name in load_weights(base) if name.startswith(frozen)}
    assert ("maxout.weight" in unchanged) == (preset != "m-refnet")
    assert preset == "cc-nmt" or trained_weights["decoder.adapter_proj.weight"].any()


@pytest.mark.parametrize(
    ("preset", "base_family"), [("m-refnet", "bahdanau"), ("b-refnet", "deeplau")]
)
def test_resume_is_exact_in_every_stage(tmp_path, monkeypatch, preset, base_family):
    options = TEXT | {
        "preset": preset,
        "base": base_family,
        "width": 16,
        "steps": 10,
        "dropout": 0.1,
    }
    options |= {"base_share": 0.2, "checkpoint_every": 1, "anchors": 4, "valid_every": 5}
    uninterrupted, save = train(out=tmp_path / "a", **options), CheckpointHook.save

    def save_and_interrupt(self, trainer):
        save(self, trainer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointHook, "save", save_and_interrupt)
        for _ in range(6):
            with pytest.raises(KeyboardInterrupt):
                train(out=tmp_path / "b", **options)
    assert_close(
        load_weights(train(out=tmp_path / "b", **options)),
        load_weights(uninterrupted),
        rtol=0,
        atol=0,
    )


def test_blank_rows_end_documents_in_any_format(tmp_path, file):
    rows = "\r\n".join(["en\tde", "", "a\tA", "b\tB", "c\tC", "", "\t", "d\tD", "e\tE", ""])
    options = TEXT | {"train": file("a.TSV", rows), "preset": "cc-nmt", "history": 1, "steps": 1}
    data = PreprocessedCorpus.load(train(out=tmp_path / "run", width=8, **options).state_directory)
    sources = [
        "".join(data.tokenizer.convert_ids_to_tokens(ids)).replace("</s>", "|")
        for ids in data.source
    ]
    assert [s.replace("▁", "") for s in sources] == ["a|", "a|A|b|", "b|B|c|", "d|", "d|D|e|"]


@pytest.fixture(params=["cs-nmt", "cc-nmt"])
def document_translator(request, tmp_path, base):
    run = train(**TEXT, out=tmp_path / "run", preset=request.param, init=base.directory, steps=2)
    translator = Translator.load(run.directory, quiet=True)
    translator.model.double()
    for weight in translator.model.decoder.parameters():
        weight.data *= 2
    return translator


def test_batched_documents_match_separate_translation(document_translator):
    documents = [[source for source, _ in document] for document in toy.documents(3, "test")]
    documents[1].pop()

    def score_lines(lines, **options):
        return [
            best.score
            for (best,), x in zip(
                document_translator.nbest(lines, 1, **options), lines, strict=True
            )
            if x
        ]

    lines, separate = (
        [x for document in documents for x in ("", *document)],
        [s for d in documents for s in score_lines(d)],
    )
    assert score_lines(lines) == pytest.approx(separate)
    assert score_lines(lines, batch_size=1) == pytest.approx(separate)
    assert score_lines(documents[0][1:2]) != pytest.approx(separate[1:2], abs=1e-7, rel=0)
    assert document_translator(" ".join(documents[0])) == " ".join(
        document_translator.translate(documents[0])
    )


def test_given_translations_are_scored_in_context(document_translator):
    (first, second, *_), *_ = toy.documents(1, "test")
    joined, apart = (
        document_translator.score(*zip(*rows, strict=True))[-1]
        for rows in ([first, second], [first, DOCUMENT_BOUNDARY, second])
    )
    assert (
        apart == pytest.approx(document_translator.score(*zip(second, strict=True))[0])
        and joined != apart
    )


def test_uses_that_would_lose_document_context_are_refused(
    tmp_path, file, document_translator, base, refused
):
    for call in (
        lambda: Translator.load([tmp_path / "run", base.directory]),
        lambda: Translator.load(tmp_path / "run", rescore=base.directory),
        lambda: translate_file(tmp_path / "run", file("in", "Hi."), tmp_path / "out"),
    ):
        with refused("sentence-level"):
            call()
    with refused("documents"):
        train(**TEXT | {"valid": None}, out=tmp_path / "x", init=tmp_path / "run")


@pytest.mark.parametrize("preset", AUGMENTED_RNN_PRESETS)
def test_augmented_rnn_has_a_cost_but_cannot_build_a_system(preset, refused):
    options = {"data": "toy", "width": 16, "steps": 10}
    assert cost(preset=preset, **options).parameters > cost(preset="bahdanau", **options).parameters
    with refused("building a system", preset):
        plan_system(preset=preset, **options)
