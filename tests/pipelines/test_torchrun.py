"""Real torchrun processes, with their rendezvous on the loopback address."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from nmt_core import read_lines, train, train_lm
from nmt_core.data.toy import corpus as toy
from nmt_core.training.run import Run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")

# Three micro-batches per update: each rank gets one, and the third is split between them.
TINY = {"src_lang": "en", "tgt_lang": "de", "width": 8, "encoder_layers": 1, "decoder_layers": 1}
TINY |= {"vocab_size": 600, "batch_tokens": 300, "device_tokens": 100, "device": "cpu"}


@contextmanager
def start_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}".split()
    command = [sys.executable, *launcher, "--master-addr=127.0.0.1", *map(str, arguments)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_torchrun(*arguments, expected_status=0):
    with start_torchrun(*arguments) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == expected_status, output
    return output


def get_rank_pids(launcher):
    """Return the process ids of the ranks that `launcher` started, in order."""
    children = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return sorted(int(pid) for path in children for pid in path.read_text().split())


def wait_for_new_checkpoint(run, process):
    initial_mtime = run.checkpoint.exists() and run.checkpoint.stat().st_mtime_ns
    while not run.checkpoint.exists() or run.checkpoint.stat().st_mtime_ns == initial_mtime:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


def load_checkpoint(run):
    return torch.load(run.checkpoint, weights_only=True)


class Job(NamedTuple):
    run: Run
    command: list[str]  # the arguments of torchrun
    options: dict  # the same run, as arguments of `train`


@pytest.fixture
def make_job(file, tmp_path):
    """Return a function that builds a `Job` from a directory name and setting overrides."""
    train_file = file("train.tsv", "".join(f"{en}\t{de}\n" for en, de in toy.pairs(40)))
    valid_file = file("valid.tsv", "\t".join(toy.pairs(1, "valid")[0]))  # none for the second rank

    def build_job(name, **overrides):
        options = (
            TINY | {"train": train_file, "valid": valid_file, "out": tmp_path / name} | overrides
        )
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        return Job(Run(tmp_path / name), ["-m", "nmt_core", "train", *flags], options)

    return build_job


def test_two_ranks_match_one_process_and_log_once(make_job):
    settings = {"steps": 5, "dropout": 0.0, "softmax_sample": 0, "valid_every": 1}
    two_ranks, command, _ = make_job("two", **settings)
    output = run_torchrun(*command)
    one_rank = train(**make_job("one", **settings).options)
    assert len(two_ranks.log()) == 5
    for actual, expected in zip(two_ranks.log(), one_rank.log(), strict=True):
        for key in ("tokens", "epoch", "loss", "gradient_norm"):
            assert actual[key] == pytest.approx(expected[key], rel=1e-4)
    assert output.count("training pairs") == output.count("saved ") == 1
    result = two_ranks.record["result"]
    assert result["device_hours"] == pytest.approx(2 * result["seconds"] / 3600, rel=0.01)


def test_run_resumes_exactly_after_sigkill_and_sigterm(make_job):
    settings = {"steps": 120, "dropout": 0.2, "valid_every": 40}
    run, command, _ = make_job("interrupted", checkpoint_every=7, **settings)
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        with start_torchrun(*command) as process:
            wait_for_new_checkpoint(run, process)
            rank_pids = get_rank_pids(process)
            os.kill(rank_pids[1], signal_number)
            output = process.communicate(timeout=60)[0]
        assert process.returncode == 1
        assert not any(Path(f"/proc/{pid}").exists() for pid in rank_pids)
    step = load_checkpoint(run)["trainer_state"]["step"]
    assert re.search(r"stopped after step (\d+)", output)[1] == str(step)

    assert f"resuming after step {step}" in run_torchrun(*command)
    uninterrupted, command, _ = make_job("uninterrupted", **settings)
    run_torchrun(*command)
    torch.testing.assert_close(
        load_checkpoint(run)["model"], load_checkpoint(uninterrupted)["model"], atol=0, rtol=0
    )
    assert [e | {"seconds": 0} for e in run.log()] == [
        e | {"seconds": 0} for e in uninterrupted.log()
    ]


def test_run_resumes_with_different_world_size(make_job):
    settings = {"steps": 60, "dropout": 0.2, "batch_tokens": 200, "optimiser": "adamw"}
    run, command, options = make_job("moved", checkpoint_every=2, **settings)
    with start_torchrun(*command) as process:
        wait_for_new_checkpoint(run, process)
        process.terminate()  # as a scheduler does
        assert "stopped after step" in process.communicate(timeout=60)[0]
    assert load_checkpoint(run)["trainer_state"]["step"] < 60
    actual = train(**options).log()[-1]
    expected = train(**make_job("uninterrupted", **settings).options).log()[-1]
    assert actual["tokens"] == pytest.approx(expected["tokens"], rel=1e-4)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_oom_on_one_rank_stops_all_and_names_setting(make_job, file):
    script = file(
        "oom.py",
        "import os, torch\n"
        "from nmt_core.cli.main import main\n"
        "from nmt_core.losses.cross_entropy import SampledCrossEntropy\n"
        "def raise_oom(*_): raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "if os.environ['RANK'] == '1': SampledCrossEntropy.__call__ = raise_oom\n"
        "raise SystemExit(main())\n",
    )
    output = run_torchrun(script, *make_job("run", steps=5).command[2:], expected_status=1)
    assert "error: out of memory; lower --device-tokens" in output


def test_main_process_error_is_raised_on_all_ranks(make_job):
    output = run_torchrun(*make_job("run", vocab_size=10).command, expected_status=1)
    assert "error: --vocab-size 10 is too small" in output and "between ranks" not in output


def test_gloo_threads_end_before_interpreter_exits(file):
    """A thread that outlives the interpreter can abort a run that has succeeded."""
    script = file(
        "threads.py",
        "import atexit, pathlib, torch\n"
        "from nmt_core.distributed import DistributedContext\n"
        "def print_has_gloo(when):\n"
        "    names = [p.read_text() for p in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "    print(f'{when}: {any(\"gloo\" in name for name in names)}\\n', end='')\n"
        "atexit.register(print_has_gloo, 'at exit')\n"
        "distributed = DistributedContext.init_distributed(torch.device('cpu'))\n"
        "distributed.run_on_main_process(lambda: print_has_gloo('running'))\n",
    )
    output = run_torchrun(script)
    assert (output.count("running: True"), output.count("at exit: False")) == (1, 2)


def test_file_translation_is_sharded_and_keeps_line_order(trained, file):
    lines = [english for english, _ in toy.pairs(4200, "test")]  # three shards
    source = file("in.en", "\n".join(lines))
    options = "--input", source, "--output", source.with_name("out.de"), "--beam=1", "--device=cpu"
    run_torchrun("-m", "nmt_core", "translate", trained.directory, *options)
    expected = trained.translator().translate(lines, beam=1)
    matches = [
        a == b for a, b in zip(read_lines(source.with_name("out.de")), expected, strict=True)
    ]
    assert sum(matches) > 0.999 * len(lines)  # the number of threads can change a near tie


def test_chapter_trains_on_all_ranks_and_reports_once(file, tmp_path, monkeypatch):
    monkeypatch.setenv("NMT_RUNS", str(tmp_path))
    script = file(
        "c.py",
        "from nmt_core.course import Chapter, plots\n"
        "chapter = Chapter('c')\n"
        "corpus = chapter.corpus('toy', 'en', 'de')\n"
        "run = chapter.train(corpus, steps=2, width=8)\n"
        "chapter.evaluate('e', {'a': [de for _, de in corpus.test]}, corpus)\n"
        "chapter.show_recorded_scores('e')\n"
        "chapter.show(plots.create_figure()[0], 'f', run.record['result']['device'])\n",
    )
    output = run_torchrun(script, "--scale", "laptop")
    assert output.count("Recorded on") == output.count("[figure") == output.count("\n2 x ") == 1
    assert len(json.loads((tmp_path / "results" / "c.json").read_text())["rows"]) == 1


def test_distillation_with_odc_resumes_exactly_on_two_ranks(make_job, trained):
    options = {"steps": 80, "valid_every": 4, "teacher": trained.directory, "average": "ema"}
    options |= {"odc": "best-k", "keep": 2, "odc_warmup": 0, "dropout": 0.2, "warmup": 1}
    run, command, _ = make_job("interrupted", checkpoint_every=30, **options)
    with start_torchrun(*command) as process:
        wait_for_new_checkpoint(run, process)
        os.kill(get_rank_pids(process)[1], signal.SIGKILL)
        process.communicate(timeout=60)
    assert "resuming after step" in run_torchrun(*command)
    uninterrupted, command, _ = make_job("uninterrupted", **options)
    run_torchrun(*command)
    sources = [english for english, _ in toy.pairs(40)]
    assert read_lines(run.state_directory / "distilled.txt") == trained.translator().translate(
        sources
    )
    assert run.record["result"]["odc_share"] == uninterrupted.record["result"]["odc_share"] > 0.2
    assert (
        len({(r.directory / "model.safetensors").read_bytes() for r in (run, uninterrupted)}) == 1
    )


def test_two_ranks_build_one_system(tmp_path, file):
    def write_pairs(domain, pair_count):
        lines = [f"{source}\t{target}\n" for source, target in toy.pairs(pair_count, domain=domain)]
        return file(f"{domain}.tsv", "".join(lines))

    pairs = write_pairs("everyday", 30)
    domain = write_pairs("office", 20)
    texts = "--train", pairs, "--in-domain", domain, "--src-lang", "en", "--tgt-lang", "de"
    mono = file("mono", "\n".join(toy.monolingual(10, "de")))
    options = "--steps=2", "--width=8", "--members=1", "--reversed-members=0", "--nbest=2"
    output = run_torchrun(
        "-m", "nmt_core", "system", *texts, "--mono", mono, *options, "--out", tmp_path / "s"
    )
    results = json.loads((tmp_path / "s/results.json").read_bytes())
    assert [*results["rows"]] == [*"abce"] and results["hardware"].startswith("2 x ")
    assert output.count("its report is") == 1


def test_two_ranks_match_one_process_on_word_lm_and_keep_base_frozen(file, tmp_path):
    text = toy.monolingual(200, "de")
    lm_options = {"width": 8, "steps": 6, "columns": 3, "window": 9}
    lm_options |= {"softmax_sample": 0, "device": "cpu"}
    translation_options = {
        "data": "toy",
        "valid": toy.pairs(4, "valid"),
        "steps": 3,
        "device": "cpu",
    }
    base = (
        train(**translation_options, out=tmp_path / "base", preset="bahdanau", width=8)
        .translator()
        .model
    )
    script = file(
        "both.py",
        f"import os, nmt_core\nos.chdir({str(tmp_path)!r})\n"
        f"nmt_core.train_lm({text}, out='two', **{lm_options})\n"
        f"nmt_core.train(**{translation_options}, out='refnet', preset='b-refnet', init='base')\n",
    )
    run_torchrun(script)
    one_rank = train_lm(text, out=tmp_path / "one", **lm_options)
    two_ranks = Run(tmp_path / "two")
    assert two_ranks.log()[-1]["valid"] == pytest.approx(one_rank.log()[-1]["valid"], rel=1e-4)
    refnet_weights = Run(tmp_path / "refnet").translator().model.state_dict()
    assert all(refnet_weights[name].equal(weight) for name, weight in base.state_dict().items())
