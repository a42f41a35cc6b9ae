import json
import subprocess
import sys
from pathlib import Path

from nmt_core.settings.word_lm_presets import LM_AUTOSIZED_PRESETS

TRANSLATION_FAMILIES = [
    "transformer",
    "rnn-fixed",
    "bahdanau",
    "luong",
    "deeplau",
    "apt",
    "m-refnet",
    "b-refnet",
    "cs-nmt",
    "cc-nmt",
    "nat",
    "cmlm",
    "sat",
    "recoversat",
]


def test_gpu_check_passes_at_tiny_scale(tmp_path):
    script = Path(__file__).parent.parent / "benchmarks" / "gpu.py"
    subprocess.run([sys.executable, script, "--tiny", "--out", tmp_path / "out.json"], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert {row.get("family") or row["check"] for row in rows if row.get("passed")} == {
        *TRANSLATION_FAMILIES,
        *LM_AUTOSIZED_PRESETS,
        "ema",
        *(f"overflow, {optimizer}" for optimizer in ("sgd", "adamw", "muon")),
    }
    assert {"nmt_core", "nn.Transformer"} <= {row["system"] for row in rows if row.get("speed")}
