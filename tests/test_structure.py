import ast
import subprocess
import sys
from pathlib import Path

import nmt_core

LIBRARY = Path(nmt_core.__file__).parent
ORDER = [
    *("errors", "log", "files", "settings", "devices", "distributed"),
    *("data", "evaluation", "layers", "losses", "search", "models", "inference", "training"),
    *("tasks", "costs", "pipelines", "course", "cli", "__main__"),
]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_package_imports_only_earlier_ones():
    for path in LIBRARY.rglob("*.py"):
        package = path.relative_to(LIBRARY).with_suffix("").parts[0]
        if package != "__init__":
            for name in list_imports(path):
                if name.startswith("nmt_core."):
                    assert name.split(".")[1] in ORDER[: ORDER.index(package) + 1], (path, name)


def test_settings_reading_and_scoring_do_not_load_torch():
    paths = [
        p for f in ("settings", "data", "evaluation", "cli") for p in (LIBRARY / f).rglob("*.py")
    ]
    names = [".".join(p.relative_to(LIBRARY.parent).with_suffix("").parts) for p in paths]
    names.remove("nmt_core.data.batching")
    names.remove("nmt_core.data.bptt")
    code = (
        f"import sys, {', '.join(names)}; from nmt_core import score; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_translating_does_not_load_the_compiler():
    code = "import sys, nmt_core; nmt_core.Translator.load('de-en').translate(['Hallo.'])"
    code += "; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_export_resolves():
    for name in nmt_core.__all__:
        assert getattr(nmt_core, name).__name__ == name
    assert not hasattr(nmt_core, "nothing")
