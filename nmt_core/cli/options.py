"""The argument parser, the options that commands share, and flags generated from settings."""

import argparse
import difflib
from collections.abc import Collection, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn

from nmt_core.errors import UserError
from nmt_core.settings.base import get_choices, get_declared_fields, get_value_type, to_cli_flag
from nmt_core.settings.peer_options import describe_equivalents, to_keyword

OptionContainer = argparse._ActionsContainer  # a parser, or one of its argument groups
METAVARS = {int: "N", float: "X", str: "NAME"}


class StoreOnce(argparse.Action):
    """Stores an option's value, and rejects a second one that would silently replace it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        if option_string and hasattr(namespace, self.dest):
            previous = getattr(namespace, self.dest)
            parser.error(f"{option_string} takes one value, but got {previous} and {values}")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """A parser that raises `UserError`, and omits absent options so that Python defaults apply."""

    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)
        self.register("action", None, StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse `args`, and reject an unknown flag here, where the subcommand's flags are known."""
        namespace, unknown_arguments = super().parse_known_args(args, namespace)
        for argument in unknown_arguments:
            if argument.startswith("--") and argument != "--":
                self.error(self._describe_unknown_flag(argument.partition("=")[0]))
        return namespace, unknown_arguments

    def _describe_unknown_flag(self, flag: str) -> str:
        """Return a message that suggests our equivalent of `flag`, or the closest spelling."""
        known_names = [to_keyword(known_flag) for known_flag in self._option_string_actions]
        if equivalents := describe_equivalents(flag, known_names, to_cli_flag):
            return f"unknown option {flag}; use {equivalents}"
        if close_matches := difflib.get_close_matches(to_keyword(flag), known_names, n=1):
            return f"unknown option {flag}; did you mean {to_cli_flag(close_matches[0])}?"
        return f"unknown option {flag}"


def add_setting(parser: OptionContainer, spec: Field[Any], set_by_preset: bool = False) -> None:
    """Add the flag of the setting `spec`. If `set_by_preset`, its help gives no fixed default."""
    flag = to_cli_flag(spec.name)
    default = "by the preset" if set_by_preset else spec.default
    help_text = spec.metadata["help"]
    if default is not None:
        help_text += f" (default: {default})"
    value_type = get_value_type(spec)
    if value_type is bool:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
    elif choices := get_choices(spec):
        parser.add_argument(flag, choices=choices, help=help_text)
    else:
        parser.add_argument(flag, type=value_type, metavar=METAVARS[value_type], help=help_text)


def add_settings(
    parser: argparse.ArgumentParser,
    settings_class: Any,
    preset_fields: Collection[str] = (),
    excluded_fields: Collection[str] = (),
) -> None:
    """Add a group with one flag for each field that `settings_class` declares.

    Args:
        parser: The command's parser.
        settings_class: A `Settings` dataclass. Its docstring is the group's title.
        preset_fields: The fields whose defaults come from the preset, not from the dataclass.
        excluded_fields: The fields that get no flag in this group.
    """
    group = parser.add_argument_group(settings_class.__doc__)
    for spec in get_declared_fields(settings_class):
        if spec.name not in excluded_fields:
            add_setting(group, spec, spec.name in preset_fields)


def add_corpus_option(
    parser: OptionContainer, flag: str, help: str, required: bool = False
) -> None:
    """Add a `flag` for files of pairs. Each repetition of it gives another group of files."""
    parser.add_argument(
        flag, nargs="+", action="append", type=Path, required=required, metavar="FILE", help=help
    )


def add_text_option(parser: OptionContainer, flag: str, help: str) -> None:
    """Add a repeatable `flag` for files of monolingual text."""
    parser.add_argument(flag, nargs="+", action="extend", type=Path, metavar="FILE", help=help)


def add_encoding_option(parser: OptionContainer) -> None:
    """Add --encoding."""
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="input encoding, such as cp1252 or shift_jis (default: UTF-8, or by the BOM)",
    )


def add_language_options(parser: OptionContainer) -> None:
    """Add --src-lang and --tgt-lang."""
    parser.add_argument("--src-lang", metavar="LANG", help="source language, such as de")
    parser.add_argument("--tgt-lang", metavar="LANG", help="target language, such as en")


def add_device_option(parser: OptionContainer) -> None:
    """Add --device."""
    parser.add_argument("--device", help="cuda, cuda:N, mps or cpu (default: the best available)")


def add_config_option(parser: OptionContainer) -> None:
    """Add --config."""
    parser.add_argument(
        "--config", metavar="FILE", help="TOML file of settings; flags override its values"
    )


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    """Add --last and --best, which select among the checkpoints of a run."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--last", type=int, metavar="K", help="the last K checkpoints that the run MODEL kept")
    add("--best", type=int, metavar="K", help="the K checkpoints with the best validation BLEU")
