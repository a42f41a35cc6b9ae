"""The GPU check: python benchmarks/gpu.py [--tiny] [--compile] [--out FILE.json]

It needs no network. First every model family must agree with the CPU, and learn in the device's
default precision. EMA must follow cuDNN's weights, and an fp16 overflow must skip its step. Then
decoding latency is timed, and the training of Transformer base and big beside `nn.Transformer` and,
if it is installed, transformers. --tiny shrinks everything so that the same code runs on a CPU.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so it runs without installing

import torch

from benchmarks.gpu_checks import run_checks
from benchmarks.gpu_speed import run_speed_benchmarks
from nmt_core.devices import describe_device, select_device


def main() -> int:
    """Print and save each row as soon as it is measured. Return 1 if a check failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, on big")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    device = select_device()
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU here; use --tiny")
    torch.backends.cudnn.allow_tf32 = False  # or recurrent layers would round unlike the CPU's

    environment = {"device": describe_device(device), "torch": str(torch.__version__)}
    speed_rows = run_speed_benchmarks(device, arguments.tiny, arguments.compile)
    rows = []
    for row in itertools.chain(run_checks(device), speed_rows):
        rows.append(environment | row)
        print(json.dumps(rows[-1]), flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(rows, indent=2))
    return 0 if all(row.get("passed", True) for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
