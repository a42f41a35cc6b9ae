import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from nmt_core import UserError, train
from nmt_core.data.downloads import get_download_directory
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.data.toy import corpus as toy
from nmt_core.models.registry import get_model_family


def pytest_addoption(parser):
    parser.addoption("--every-script", action="store_true", help="run all chapters as scripts")


def pytest_collection_modifyitems(config, items):
    """The book runs every chapter as a notebook. As scripts, only a few quick ones run."""
    scripts = [item for item in items if item.name.startswith("test_chapter_runs")]
    quick = [item for item in scripts if item.name.split("[")[1][:2] in ("01", "11", "18", "21")]
    selected = scripts if config.getoption("every_script") else quick
    items[:] = [item for item in items if item not in scripts] + selected


@pytest.fixture
def refused():
    """`with refused("a", "b"):` expects a one-line UserError that mentions both."""

    def expect_error(*parts):
        def is_expected_error(error):
            return "\n" not in str(error) and all(str(part) in str(error) for part in parts)

        return pytest.raises(UserError, check=is_expected_error)

    return expect_error


@pytest.fixture
def file(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.fixture(scope="session")
def real_corpus():
    """Return the path of a corpus in the download directory, or skip the test if it is absent."""

    def find_path(name, directory=None):
        path = Path(directory or get_download_directory(), name)
        if not path.exists():
            pytest.skip(f"{name} has not been downloaded")
        return path

    return find_path


@pytest.fixture(scope="session")
def nmt():
    """Run the command in a subprocess."""

    def run_command(*arguments, stdin=b"", env=None, **options):
        command = [sys.executable, "-m", "nmt_core", *map(str, arguments)]
        env = os.environ | (env or {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        result = subprocess.run(command, input=stdin, env=env, timeout=300, **options)
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        return result

    return run_command


@pytest.fixture(scope="session")
def subwords():
    return SentencePieceTokenizer.train(
        [line for pair in toy.pairs(300) for line in pair], 500, "bpe"
    )


@pytest.fixture
def tiny_model():
    """An untrained float64 model whose predictions depend strongly on its input."""

    def build_tiny_model(vocab_size=20, seed=0, family="transformer", **settings):
        torch.manual_seed(seed)
        settings_class, build_model = get_model_family(family)
        shape = {"width": 16, "encoder_layers": 2, "dropout": 0.0}
        shape |= {"feed_forward": 32, "heads": 2} if hasattr(settings_class, "heads") else {}
        model = build_model(settings_class(**shape | settings), vocab_size).double().eval()
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        return model

    return build_tiny_model


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small English-German model that has learnt the toy grammar. Workers share one run."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    shape = {"width": 64, "feed_forward": 128, "encoder_layers": 2, "decoder_layers": 2}
    with FileLock(directory / "trained.lock"):
        return train(data="toy", out=directory / "trained", steps=350, device="cpu", **shape)
