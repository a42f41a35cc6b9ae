"""A sequence of frames, rendered as self-contained HTML or as plain text."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

RowStyle = Literal["default", "finished", "discarded"]

TEMPLATES = Environment(
    loader=PackageLoader("nmt_core.course.steppers", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Token(NamedTuple):
    """One token of a row. An attention `weight` is shown beside it, and as a bar."""

    text: str
    is_current: bool = False
    weight: float | None = None

    def __str__(self) -> str:
        return self.text if self.weight is None else f"{self.text} ({self.weight:.2f})"


class Row(NamedTuple):
    """A labelled sequence of tokens. `style` selects its colour, and `note` follows it."""

    label: str
    tokens: list[Token]
    note: str = ""
    style: RowStyle = "default"

    def __str__(self) -> str:
        tokens = " ".join(map(str, self.tokens))
        return f"{self.label}: {tokens}" + (f"  [{self.note}]" if self.note else "")


class Frame(NamedTuple):
    """What a stepper shows at one step."""

    caption: str
    rows: list[Row]


@dataclass(frozen=True, repr=False)
class Stepper:
    """A figure that shows one of its `frames` at a time. `title` is its accessible name."""

    title: str
    frames: list[Frame]

    def _repr_html_(self) -> str:
        """Return HTML with Previous and Next buttons; without scripts it shows the last frame.

        It has no element ids, so any number of steppers, even equal ones, can share a page.
        """
        return TEMPLATES.get_template("stepper.html").render(title=self.title, frames=self.frames)

    def __str__(self) -> str:
        """Return all frames as plain text, for a chapter that runs as a script."""
        lines = [self.title]
        for frame in self.frames:
            lines += [frame.caption, *(f"  {row}" for row in frame.rows)]
        return "\n".join(lines)

    __repr__ = __str__
