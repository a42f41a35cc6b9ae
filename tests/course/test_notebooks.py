import json
import subprocess

import pytest

from nmt_core.course import notebooks

HEADER = """\
# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---
"""


def write_source(path, code, prose="Prose.", tags=""):
    path.write_text(f"{HEADER}\n# %% [markdown]\n# {prose}\n\n# %%{tags}\n{code}\n")
    return path


def test_regenerating_a_notebook_is_deterministic(tmp_path):
    code = (
        "import sys, time\n"
        "from nmt_core.course import Chapter, plots\n"
        "print(time.time(), file=sys.stderr)\n"
        "Chapter('example').show(plots.create_figure()[0], 'figure', '<b>', alt='Empty axes')"
    )
    source_path = write_source(tmp_path / "example.py", code)
    notebooks.regenerate_notebook(source_path)
    first_version = source_path.with_suffix(".ipynb").read_text()
    notebooks.regenerate_notebook(source_path)
    assert source_path.with_suffix(".ipynb").read_text() == first_version
    assert all(part in first_version for part in ("image/png", "&lt;b&gt;", '"alt": "Empty axes"'))
    assert notebooks.is_current(source_path)
    write_source(source_path, f"{code}\nprint(1)")
    assert not notebooks.is_current(source_path)


def test_command_executes_only_after_a_code_change(tmp_path, monkeypatch):
    monkeypatch.delenv("NMT_SEED", raising=False)
    code = "import uuid\nprint(uuid.uuid4())"
    source_path = write_source(tmp_path / "example.py", code)

    def update_notebook():
        notebooks.main([str(source_path)])
        assert notebooks.is_current(source_path)
        return json.loads(source_path.with_suffix(".ipynb").read_bytes())["cells"][-1]

    first_outputs = update_notebook()["outputs"]
    write_source(source_path, code, prose="Other prose.", tags=' tags=["hide-input"]')
    cell = update_notebook()
    assert cell["outputs"] == first_outputs
    assert cell["metadata"] == {"jupyter": {"source_hidden": True}, "tags": ["hide-input"]}
    write_source(source_path, f"{code}  # edited")
    assert update_notebook()["outputs"] != first_outputs


def test_command_rejects_a_missing_source_and_another_seed(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        notebooks.main([str(tmp_path / "missing.py")])
    assert "missing.py" in capsys.readouterr().err
    monkeypatch.setenv("NMT_SEED", "2")
    with pytest.raises(SystemExit):
        notebooks.main([str(write_source(tmp_path / "example.py", "1"))])
    assert "NMT_SEED is '2'" in capsys.readouterr().err


def test_install_cell_does_nothing_where_the_course_is_installed(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it ran a command"))
    exec(notebooks.INSTALL_CELL, {})
