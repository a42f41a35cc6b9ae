"""Convert a model for CTranslate2. nmt translate accepts the result."""

from argparse import ArgumentParser
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model directory from nmt train")
    add("--out", required=True, metavar="DIR", help="output directory, which must not exist")
    add(
        "--quantisation",
        metavar="TYPE",
        help="weight quantization: int8 (default), float16 or float32",
    )


def run_command(**options: Any) -> None:
    from nmt_core.pipelines.export import export

    print(f"saved {export(**options)}")
