"""Average the weights of checkpoints from one run into a new model."""

from argparse import ArgumentParser
from typing import Any

from nmt_core.cli.options import add_checkpoint_options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="model directories, or one run with --last or --best",
    )
    add("--out", required=True, metavar="DIR", help="output directory, which must not exist")
    add_checkpoint_options(parser)


def run_command(**options: Any) -> None:
    from nmt_core.pipelines.average import average

    print(f"saved {average(**options)}")
