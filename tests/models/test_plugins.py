"""The plug-ins of docs/extending.md. Registration is global, so they run in subprocesses."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from nmt_core import register
from nmt_core.layers.attention import MultiHeadAttention
from nmt_core.layers.recurrent_attention import DotAttention
from nmt_core.models.transformer import Transformer
from nmt_core.settings.base import setting
from nmt_core.settings.models import TransformerSettings

DOCS = Path(__file__).parents[2] / "docs"
PATH = os.pathsep.join([str(DOCS / "examples"), os.environ.get("PYTHONPATH", "")])
ENV = {"PYTHONPATH": PATH, "NMT_PLUGINS": "alibi"}


def test_documented_cache_check_passes_after_registering_twice():
    check_code = re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S)[-1]
    reload_code = "import importlib, alibi\nimportlib.reload(alibi)\nfrom alibi import *\n"
    cli_code = "from nmt_core.cli.main import main\nassert main(['data']) == 0\n"
    subprocess.run(
        [sys.executable, "-c", reload_code + check_code + cli_code],
        env=os.environ | ENV,
        check=True,
    )


def test_plugin_trains_and_translates_and_is_required_to_load_its_model(nmt, file, tmp_path):
    pairs, out = file("a.tsv", "The child sees a book.\tDas Kind sieht ein Buch.\n"), tmp_path / "m"
    data = "--train", pairs, "--valid", pairs, "--src-lang", "en", "--tgt-lang", "de", "--out", out
    options = "--preset", "alibi", "--slope", 0.5, "--width", 32, "--steps", 100, "--dropout", 0
    assert nmt("train", *data, *options, env=ENV).returncode == 0
    result = nmt("translate", out, stdin=b"The child sees a book.\n", env=ENV)
    assert result.stdout == b"Das Kind sieht ein Buch.\n"
    assert b"NMT_PLUGINS" in nmt("translate", out).stderr
    assert b"cannot import" in nmt("data", env={"NMT_PLUGINS": "no_such_module"}).stderr


def test_plugin_brings_its_own_loss_and_search(nmt, file, tmp_path):
    env = ENV | {"NMT_PLUGINS": "ctc"}
    pairs = file("a.tsv", "The child sees a book.\tDas Kind sieht ein Buch.\n")
    out = tmp_path / "model"
    data = "--train", pairs, "--valid", pairs, "--src-lang", "en", "--tgt-lang", "de", "--out", out
    options = "--preset", "ctc", "--width", 32, "--steps", 150, "--dropout", 0
    assert nmt("train", *data, *options, env=env).returncode == 0
    result = nmt("translate", out, stdin=b"The child sees a book.\n", env=env)
    assert result.stdout == b"Das Kind sieht ein Buch.\n"
    result = nmt("translate", out, "--sample", stdin=b"A book.\n", env=env)
    assert result.returncode == 1 and b"family='ctc'" in result.stderr


@pytest.mark.parametrize(
    ("base", "old_name", "new_name"),
    [
        (MultiHeadAttention, "ask", "project_query"),
        (MultiHeadAttention, "remember", "project_key_value"),
        (DotAttention, "remember", "compute_proj_keys"),
    ],
)
def test_overriding_a_renamed_method_names_its_replacement(base, old_name, new_name, refused):
    with refused(old_name, new_name):
        type("Custom", (base,), {old_name: lambda *_: None})


def test_register_refuses_built_in_names(refused):
    @dataclass(frozen=True)
    class Nameless(TransformerSettings):
        pass

    @dataclass(frozen=True)
    class Clashing(TransformerSettings):
        family = "mine"
        seed: int = setting(1, "")

    for settings, cause in ((Nameless, "`family`"), (Clashing, "--seed")):
        with refused(cause):
            register(settings, Transformer)
