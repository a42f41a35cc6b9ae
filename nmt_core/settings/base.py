"""One definition of a setting gives its command-line flag, its help text and its validation."""

from dataclasses import Field, dataclass, field, fields
from inspect import get_annotations
from typing import Any, Literal, get_args, get_origin

from nmt_core.errors import UserError

UNBOUNDED = 2**63


def setting(
    default: Any,
    help: str,
    *,
    minimum: float = 0,
    exclusive_maximum: float = UNBOUNDED,
    architectural: bool = True,
    requires: str | None = None,
) -> Any:
    """Return the dataclass field of one setting.

    Args:
        default: The value if the user gives none.
        help: The text that `--help` prints.
        minimum: The smallest valid number.
        exclusive_maximum: Every valid number is smaller than this.
        architectural: Whether a model's trained weights depend on the setting. If False, as for
            a dropout probability, fine-tuning may change it.
        requires: The name of a setting that must be enabled for this one to have any effect.
    """
    metadata = {
        "help": help,
        "minimum": minimum,
        "exclusive_maximum": exclusive_maximum,
        "architectural": architectural,
        "requires": requires,
    }
    return field(default=default, metadata=metadata)


def get_declared_fields(group: Any) -> list[Field[Any]]:
    """Return the fields that the settings class `group` declares and does not inherit."""
    return [spec for spec in fields(group) if spec.name in get_annotations(group)]


def get_field_names(*groups: Any) -> set[str]:
    """Return the names of all fields of the settings classes `groups`."""
    return {spec.name for group in groups for spec in fields(group)}


def to_cli_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`: batch_tokens is --batch-tokens."""
    return "--" + name.replace("_", "-")


def get_choices(spec: Field[Any]) -> tuple[str, ...]:
    """Return the valid values of the `Literal` field `spec`; for any other field, none."""
    return get_args(spec.type) if get_origin(spec.type) is Literal else ()


def get_value_type(spec: Field[Any]) -> Any:
    """Return the type of the field `spec` (str, bool, int or float), ignoring `| None`."""
    if get_choices(spec):
        return str
    union_members = get_args(spec.type)
    return union_members[0] if union_members else spec.type


def validate_field(spec: Field[Any], value: Any) -> None:
    """Raise `UserError` if `value` has the wrong type or is out of range for the field `spec`."""
    if value is None and spec.default is None:
        return
    value_type = get_value_type(spec)
    if choices := get_choices(spec):
        is_valid = value in choices
        expected = "one of " + ", ".join(choices)
    elif value_type in (int, float):
        minimum, maximum = spec.metadata["minimum"], spec.metadata["exclusive_maximum"]
        is_number = isinstance(value, int | value_type) and not isinstance(value, bool)
        is_valid = is_number and minimum <= value < maximum
        expected = f"{'an integer' if value_type is int else 'a number'} of at least {minimum}"
        if maximum < UNBOUNDED or (is_number and value >= maximum):
            expected += f" and below {maximum}"
    else:
        is_valid = isinstance(value, value_type)
        expected = "true or false" if value_type is bool else "a string"
    if not is_valid:
        raise UserError(f"{to_cli_flag(spec.name)} must be {expected}, not {value!r}")


@dataclass(frozen=True)
class Settings:
    """A group of settings, validated on construction."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            validate_field(spec, getattr(self, spec.name))
        for spec in fields(self):
            value, required_name = getattr(self, spec.name), spec.metadata["requires"]
            if required_name and value != spec.default and not getattr(self, required_name):
                raise UserError(
                    f"{to_cli_flag(spec.name)} {value} has no effect without "
                    f"{to_cli_flag(required_name)}"
                )
