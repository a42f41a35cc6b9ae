import pytest

from nmt_core.cli.main import main


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty directory: (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capfd.readouterr())
