"""`nmt system` and `nmt rerank`, on tiny models."""

import json
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest

from nmt_core import Translator, cost, plan_system, rerank, score, system, train
from nmt_core.data.text_io import read_lines
from nmt_core.data.toy import corpus as toy
from nmt_core.pipelines.system.plan import SystemPlan
from nmt_core.pipelines.system.report import render_report
from nmt_core.training.run import Run

# Held-out sentences are short: an untrained model decodes to the length limit, and the masked LM
# then takes one forward pass per token.
MARKUP = "<script>&amp;</dd>"
TEST = [(MARKUP, MARKUP + " so"), ("The boss.", "Der Chef."), ("A book.", "Ein Buch.")]
TEST += [("Today.", "Heute.")]
VALID = [("The man.", "Der Mann."), ("A child.", "Ein Kind."), ("My dog.", "Mein Hund.")]
IN_DOMAIN = toy.pairs(10, domain="office")
MONO = toy.monolingual(12, "de", domain="office")
LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}
CORPORA = {  # "train" and "mono" overlap the other corpora
    "train": toy.pairs(30) + TEST[1:2] + IN_DOMAIN[:2],
    "valid": VALID,
    "test": TEST,
    "in_domain": IN_DOMAIN,
    "mono": [*MONO, VALID[0][1].upper(), TEST[1][1]],
    **LANGUAGES,
}
PARALLEL_CORPUS_NAMES = ("train", "valid", "test", "in_domain")
TINY = {"steps": 4, "width": 8, "members": 2, "nbest": 3, "valid_every": 4, "subword_type": "bpe"}


@pytest.fixture(scope="module")
def tiny_system(tmp_path_factory):
    return system(out=tmp_path_factory.mktemp("system") / "out", **CORPORA, **TINY)


@pytest.fixture
def system_copy(tiny_system, tmp_path):
    return shutil.copytree(tiny_system, tmp_path / "out")


@pytest.fixture
def cli_arguments(file, tmp_path):
    """The command that builds `tiny_system` from files with a BOM, CRLF and blank lines."""

    def save_lines(name, lines):
        return file(name, "\ufeff" + "\r\n".join(lines) + "\r\n\r\n")

    arguments = ["system", "--out", tmp_path / "out"]
    arguments += ["--mono", save_lines("mono.TXT", ["", *CORPORA["mono"]])]
    for name in PARALLEL_CORPUS_NAMES:
        sources, targets = zip(*CORPORA[name], strict=True)
        paths = [save_lines(f"{name}.en", sources), save_lines(f"{name}.de", targets)]
        arguments += [f"--{name.replace('_', '-')}", *paths]
    arguments += [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    return list(map(str, arguments))


@pytest.fixture
def cost_items(monkeypatch):
    """The rows of the last plan whose cost was estimated, by name."""
    items = {}
    estimate_cost_items = SystemPlan.estimate_cost_items

    def record_cost_items(plan):
        rows = estimate_cost_items(plan)
        items.update({row.name: row.cost for row in rows})
        return rows

    monkeypatch.setattr(SystemPlan, "estimate_cost_items", record_cost_items)
    return items


def list_artifacts(directory):
    return {path.parent.name for path in directory.glob("stages/*/done.json")}


def parse_html(page):
    """Return the set of tags in `page`, and its text nodes."""
    tags, text_nodes = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = text_nodes.append
    parser.feed(page)
    return tags, text_nodes


def test_each_stage_is_scored_on_its_translations(tiny_system):
    sources, references = zip(*TEST, strict=True)
    assert list(tiny_system.results["rows"]) == list("abcde")
    for stage, row in tiny_system.results["rows"].items():
        assert tiny_system.translator(stage).translate(sources) == tiny_system.translations(stage)
        assert row["chrf"] == score(tiny_system.translations(stage), references).chrf
    features = ["search", "backward", "forward R2L", "backward R2L", "LM", "masked LM", "length"]
    assert list(tiny_system.results["weights"]) == features


def test_training_data_excludes_held_out_sentences(tiny_system):
    (directory,) = tiny_system.directory.glob("stages/texts-*")
    assert read_lines(directory / "mono.target") == MONO
    expected = [target for _, target in toy.pairs(30) + IN_DOMAIN]
    assert read_lines(directory / "real.target") == expected


def test_final_system_translates_without_its_cache(tiny_system, tmp_path, nmt, refused):
    shutil.copytree(tiny_system, tmp_path / "moved", ignore=shutil.ignore_patterns("stages"))
    process = nmt("translate", tmp_path / "moved", stdin=f"{TEST[1][0]}\n\n".encode())
    assert process.stdout.decode() == tiny_system.translations("e")[1] + "\n\n"
    with refused("whole system"):
        train(IN_DOMAIN, init=tiny_system.directory, out=tmp_path / "fine-tuned")
    with refused("whole system"):
        Translator.load([tiny_system.directory, tiny_system.directory])


def test_report_escapes_sentences_and_loads_no_resource(tiny_system):
    page = tiny_system.report.read_text(encoding="utf-8")
    tags, text_nodes = parse_html(page)
    assert page.startswith("<!doctype html>")
    assert MARKUP in text_nodes
    assert not tags & {"script", "img", "link"}
    assert "://" not in page


def test_report_escapes_metadata_and_does_not_evaluate_it(tiny_system):
    text = '<script>alert("$x")</script> &amp; <img src=x onerror=y> {{ 6 * 7 }} </dd>'
    results = tiny_system.results | {"src_lang": text, "hardware": text, "weights": {text: 1.0}}
    hypotheses = {stage: [text] * len(TEST) for stage in "ae"}
    tags, text_nodes = parse_html(render_report(results, TEST, hypotheses))
    assert not tags & {"script", "img"}
    assert text_nodes.count(text) == 1 + 2 * len(TEST)  # the weight's heading and the examples


@pytest.mark.parametrize(
    ("change", "expected_rebuilt"),
    [
        ({"checkpoint_every": 1}, set()),
        ({"nbest": 2}, {"reranker"}),
        ({"members": 3}, {"member-3", "member-3-tuned", "reranker"}),
        (
            {"tag": False},
            {"member-1", "member-2", "reversed-1", "reranker"}
            | {"member-1-tuned", "member-2-tuned", "reversed-1-tuned"},
        ),
        ({"test": TEST[1:]}, {"texts"}),
    ],
)
def test_changed_option_rebuilds_only_dependent_artifacts(system_copy, change, expected_rebuilt):
    old_artifacts = list_artifacts(system_copy)
    system(out=system_copy, **CORPORA | TINY | change)
    rebuilt = {name.rpartition("-")[0] for name in list_artifacts(system_copy) - old_artifacts}
    assert rebuilt - {"test"} == expected_rebuilt


def test_second_run_keeps_user_files_and_the_only_copy_of_the_system(system_copy, refused):
    (system_copy / "final/thesis.txt").write_text("user data")
    system(out=system_copy, **CORPORA | TINY | {"nbest": 2})
    assert (system_copy / "final/thesis.txt").read_text() == "user data"
    assert Translator.load(system_copy).engine.nbest == 2
    shutil.rmtree(system_copy / "stages")
    with refused(system_copy / "final", "no copy"):
        system(out=system_copy, **CORPORA | TINY)
    assert Translator.load(system_copy).engine.nbest == 2


def test_reranker_that_was_not_marked_complete_is_reused(system_copy):
    (directory,) = system_copy.glob("stages/reranker-*")
    (directory / "done.json").unlink()
    (directory / "system/notes.txt").write_text("user data")
    system(out=system_copy, **CORPORA | TINY)
    assert (directory / "system/notes.txt").read_text() == "user data"
    assert (directory / "done.json").exists()


def test_system_reads_every_file_in_the_given_encoding(tiny_system, system_copy, file):
    def save_lines(name, lines):
        return file(name, "\n".join(lines).encode("utf-16-le"))  # which has no byte-order mark

    files = CORPORA | {"mono": save_lines("mono.de", CORPORA["mono"]), "encoding": "utf-16-le"}
    for name in PARALLEL_CORPUS_NAMES:
        sources, targets = zip(*CORPORA[name], strict=True)
        files[name] = [save_lines(f"{name}.en", sources), save_lines(f"{name}.de", targets)]
    system(out=system_copy, **files | TINY)
    assert list_artifacts(system_copy) == list_artifacts(tiny_system.directory)  # content hashes
    assert plan_system(**files | TINY).flops == plan_system(**CORPORA | TINY).flops


def test_killed_command_resumes_to_the_same_system(tiny_system, cli_arguments, nmt, tmp_path):
    out = tmp_path / "out"
    command = [sys.executable, "-m", "nmt_core", *cli_arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(out.glob("stages/member-1-*/run.json")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    stderr = nmt(*cli_arguments).stderr.decode()
    assert stderr.index("cost:") < stderr.index("saved")
    assert "\n(a) baseline\n" not in stderr
    assert stderr.count("first pair:") == 1
    expected = (tiny_system.directory / "final/system.json").read_bytes()
    assert (out / "final/system.json").read_bytes() == expected


def test_parallel_data_suffices_and_minutes_cover_all_stages(tmp_path):
    options = LANGUAGES | {"width": 8, "members": 2, "minutes": 0.01}
    results = system(toy.pairs(40), out=tmp_path / "out", **options).results
    assert list(results["rows"]) == list("ade")
    assert results["nbest"] == 4
    assert plan_system(**CORPORA, minutes=90).wall_hours == pytest.approx(1.5, rel=0.01)


def test_epochs_apply_to_each_model_and_its_data(tmp_path):
    options = TINY | {"steps": None, "valid_every": 999, "epochs": 2, "batch_tokens": 256}
    options |= {"members": 1, "reversed_members": 0, "in_domain": None, "upsample": 2}
    system(out=tmp_path / "out", **CORPORA | options)
    results = {
        path.parent.name.rpartition("-")[0]: Run(path.parent).record["result"]
        for path in tmp_path.glob("out/stages/*/run.json")
    }
    expected = dict.fromkeys(["baseline", "backward", "member-1"], 2)
    expected |= dict.fromkeys(["backward-reversed", "transformer-lm", "masked-lm"], 1)
    assert {name: result["epochs"] for name, result in results.items()} == pytest.approx(expected)
    assert results["member-1"]["steps"] > 2 * results["baseline"]["steps"]


def test_plan_prices_epochs_over_upsampled_data(cost_items):
    options = {"width": 8, "members": 1, "epochs": 1000, "batch_tokens": 100, "upsample": 3}
    plan_system(train=toy.pairs(40), valid=VALID, test=TEST, mono=MONO, **LANGUAGES | options)
    ratio = cost_items["member-1"].flops / cost_items["baseline"].flops
    assert ratio == pytest.approx((3 * 40 + len(MONO)) / 40, rel=0.01)


def test_invalid_requests_write_nothing(tmp_path, refused, file):
    overlapping_valid = [*VALID, (TEST[1][0].lower(), "anders")]
    for change, message in (
        ({"valid": overlapping_valid}, "--valid and --test overlap in 1 of 4"),
        ({"in_domain": VALID}, "--in-domain"),
        ({"mono": file("blank", "\n\n")}, "no usable lines"),
        ({"mono": None, "upsample": 2}, "without --mono"),
        ({"right_to_left": True}, "--reversed-members"),
        ({"members": 0}, "--members"),
        ({"epochs": 1}, "--epochs"),
        ({"widht": 8}, "'width'"),
    ):
        with refused(message):
            system(out=tmp_path / "out", **CORPORA | TINY | change)
    assert not (tmp_path / "out").exists()
    with refused("not a system's directory"):
        system(out=tmp_path, **CORPORA | TINY)


def test_wmt20_plan_prices_its_eight_models_like_cost(cost_items):
    options = {"preset": "wmt20", "gpu": "v100", "gpus": 16}
    total = plan_system(data="wmt20-en-de", reversed_members=4, helper_share=1.0, **options)
    prices = [
        cost_items[name].usd for name in cost_items if name.startswith(("member", "reversed"))
    ]
    assert len(prices) == 8
    assert sum(prices) == pytest.approx(cost(models=8, **options).usd)
    assert total.usd == pytest.approx(sum(item.usd for item in cost_items.values()))


def test_strong_scorer_raises_bleu_of_weak_model(trained, tmp_path, nmt, file):
    options = {"subwords": trained.directory, "steps": 130, "width": 48, "valid_every": 130}
    valid = toy.pairs(50, "valid")
    weak = train(valid=valid[:2], data="toy", out=tmp_path / "weak", **options)
    rerank(weak.directory, trained.directory, valid, tmp_path / "system", nbest=8)
    config = json.loads((tmp_path / "system/system.json").read_text())
    sources, references = zip(*valid, strict=True)
    bleu = score(Translator.load(tmp_path / "system").translate(sources), references).bleu
    assert bleu == pytest.approx(config["tuning_bleu"]["reranked"])
    assert config["tuning_bleu"]["search"] + 1 < bleu <= config["tuning_bleu"]["oracle"]

    valid_path = file("valid.tsv", "".join(f"{source}\t{target}\n" for source, target in valid))
    arguments = ["--scorers", trained.directory, "--valid", valid_path, "--nbest", 8]
    nmt("rerank", weak.directory, *arguments, "--out", tmp_path / "from-cli")
    assert json.loads((tmp_path / "from-cli/system.json").read_text()) == config
