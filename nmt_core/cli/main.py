"""The entry point. Each command is a module with `add_arguments` and `run_command`."""

import io
import os
import sys
from argparse import Action
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from nmt_core.cli import average, cost, data, export, lm, rerank, score, system, train, translate
from nmt_core.cli.options import Parser
from nmt_core.errors import UserError

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, translate, score, system, rerank, lm, average, cost, export, data)
}


def load_plugins() -> None:
    """Import the modules in NMT_PLUGINS, which `register` model families."""
    for entry in os.environ.get("NMT_PLUGINS", "").split(","):
        name = entry.strip()
        if not name:
            continue
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(
                f"NMT_PLUGINS: cannot import {name} ({error}); see PYTHONPATH"
            ) from error


class PrintVersion(Action):
    """Prints the version. It is looked up lazily, since that would slow every command's start."""

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"nmt {version('nmt-core')}")
        except PackageNotFoundError as error:
            raise UserError("nmt-core is not installed, so it has no version") from error
        sys.exit(0)


def build_parser() -> Parser:
    """Return the parser of `nmt` and all its subcommands."""
    parser = Parser(prog="nmt", description="Train, run and score neural translation models.")
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (default: `sys.argv`), and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        load_plugins()
        options = vars(build_parser().parse_args(arguments))
        COMMANDS[options.pop("command")].run_command(**options)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # a closed pipe, as after `| head`, is normal
            print(f"error: {error.filename or 'output'}: {error.strerror}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else the flush at exit would fail again
        return 1
    return 0
