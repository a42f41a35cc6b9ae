"""The exception for invalid input, and the errors that several packages raise."""

import difflib
from collections.abc import Iterable, Mapping


class UserError(Exception):
    """An error that the user can correct. The command line prints it without a traceback."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UserError:
    """Return the error for an unknown `name` of the given `kind`, such as "preset".

    The message suggests the closest of `known_names` or, if none is close, lists them all.
    """
    known_names = list(known_names)
    close_matches = difflib.get_close_matches(name, known_names, n=1)
    if close_matches:
        return UserError(f"unknown {kind} {name!r}; did you mean {close_matches[0]!r}?")
    return UserError(f"unknown {kind} {name!r}; choose from {', '.join(known_names)}")


def reject_renamed_methods(subclass: type, renames: Mapping[str, str]) -> None:
    """Raise `UserError` if `subclass` defines a key of `renames`, a map from old to new names.

    The library would never call such an override, so a plug-in would silently train without it.
    """
    for old_name, new_name in renames.items():
        if hasattr(subclass, old_name):
            raise UserError(
                f"{subclass.__name__} defines {old_name}, which is never called; "
                f"rename it to {new_name}"
            )
