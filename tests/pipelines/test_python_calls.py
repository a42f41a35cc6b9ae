"""Python calls accept iterators, a `Run` and a `Translator`, and reject other types."""

import pytest

import nmt_core
from nmt_core.data.toy import corpus as toy
from nmt_core.inference.loading import hash_model

PAIRS = toy.pairs(30)


@pytest.fixture(scope="module")
def tiny_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return nmt_core.train(PAIRS, src_lang="en", tgt_lang="de", steps=1, width=8, out=out)


@pytest.fixture(params=["run", "translator"])
def model(request, tiny_run):
    return tiny_run if request.param == "run" else tiny_run.translator()


def test_train_accepts_iterators_and_model_objects(tmp_path, tiny_run, model):
    texts = {"train": iter(PAIRS[5:]), "valid": iter(PAIRS[:5]), "general": iter(PAIRS[:3])}
    run = nmt_core.train(**texts, init=model, teacher=model, distil="word", steps=1, out=tmp_path)
    request = run.record["request"]
    model_hash = hash_model(tiny_run.directory)
    assert (request["init_sha256"], request["teacher_sha256"]) == (model_hash, [model_hash])
    assert "general" in run.record["result"]


def test_rerank_and_average_accept_model_objects(tmp_path, tiny_run, model):
    system = nmt_core.rerank(model, [model], iter(PAIRS[:2]), tmp_path / "system", nbest=2)
    assert (system / f"model-{hash_model(tiny_run.directory)[:12]}").is_dir()
    averaged = nmt_core.average([model, model], tmp_path / "averaged")
    source = [PAIRS[0][0]]
    expected = nmt_core.Translator.load(model).translate(source)
    assert nmt_core.Translator.load(averaged).translate(source) == expected


def test_language_models_accept_iterators_and_runs(tmp_path):
    lines = [target for _, target in PAIRS]
    run = nmt_core.train_lm(iter(lines), preset="kneser-ney", out=tmp_path)
    expected = nmt_core.perplexity(tmp_path, lines).perplexity
    assert nmt_core.perplexity(run, iter(lines)).perplexity == expected


def test_every_job_of_a_plan_reads_a_shared_iterator():
    result = nmt_core.cost({"a": {}, "b": {}}, train=iter(PAIRS), src_lang="en", tgt_lang="de")
    assert str(result).count("data: 30 pairs") == 2


@pytest.mark.parametrize("name", ["init", "teacher", "subwords", "source_lm", "out", "train"])
def test_train_names_an_argument_of_the_wrong_type(tmp_path, refused, name):
    with refused(f"{name} must be", "42"):
        nmt_core.train(**{"train": PAIRS, "out": tmp_path, name: 42})


def test_other_calls_name_a_model_of_the_wrong_type(tmp_path, refused):
    with refused("model must be a path"):
        nmt_core.export(42, tmp_path / "out")
    with refused("model must be a path"):
        nmt_core.perplexity(None, ["a"])
    with refused("scorers must be a path"):
        nmt_core.rerank("de-en", [42], PAIRS, tmp_path / "out")
