"""The drawing toolkit: blocks, tensors, tokens, operators, groups and arrows.

Coordinates are pixels at 100 dpi, with the origin at the top left. `x` and `y` are centres.
"""

import math
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from typing import Literal, NamedTuple

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch, Rectangle
from matplotlib.path import Path
from matplotlib.text import Text

from nmt_core.course.plots import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY

PAGE_WIDTH, DPI = 750, 100
FONT_SIZE, SMALL_FONT_SIZE = 9.5, 8.5  # in points
TEXT_COLOR, LINE_COLOR = "#1A1A1A", "#4D4D4D"
SHAPE_HEIGHT = 16  # of the line that holds a tensor's shape

Point = tuple[float, float]
Alignment = Literal["left", "center", "right"]


class Role(Enum):
    """The colour of each kind of block. A block's text also states its role."""

    EMBEDDING = PURPLE
    LAYER = BLUE  # a recurrent cell, a stack of layers or a whole model
    ATTENTION = ORANGE  # also gates and mixture weights
    LINEAR = SKY  # projections and feed-forward networks
    OUTPUT = GREEN  # softmax layers and predictions
    LOSS = RED  # also dropout, masking and deletion
    FIXED = GREY  # data, normalization, and whatever is frozen or cached


class Box(NamedTuple):
    """The centre and size of something drawn, to which arrows attach."""

    x: float
    y: float
    width: float = 0
    height: float = 0

    def clamp_point(self, point: Point) -> Point:
        """Return the point of this box that is nearest to `point`."""
        x = min(max(point[0], self.x - self.width / 2), self.x + self.width / 2)
        y = min(max(point[1], self.y - self.height / 2), self.y + self.height / 2)
        return x, y


def lighten_color(color: str, opacity: float = 0.2) -> tuple[float, float, float]:
    """Return the RGB values of `color` at `opacity` over white."""
    red, green, blue = (1 - opacity * (1 - channel) for channel in to_rgb(color))
    return red, green, blue


def route_arrow(start: Box, end: Box, via: Sequence[Point]) -> list[Point]:
    """Return the vertices of a path from the edge of `start`, through `via`, to that of `end`."""
    if via:
        return [start.clamp_point(via[0]), *via, end.clamp_point(via[-1])]
    # Starting from the smaller box's centre makes the path axis-aligned whenever it can be.
    x = start.x if start.width <= end.width else end.x
    y = start.y if start.height <= end.height else end.y
    last = end.clamp_point(start.clamp_point((x, y)))
    return [start.clamp_point(last), last]


class Canvas:
    """A page-wide `figure` that is `height` pixels high."""

    def __init__(self, height: int) -> None:
        self.height = height
        size = PAGE_WIDTH / DPI, height / DPI
        self.figure = Figure(figsize=size, dpi=DPI, facecolor="white")
        self.figure.set_layout_engine("none")
        self.renderer = FigureCanvasAgg(self.figure).get_renderer()
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, PAGE_WIDTH), ylim=(height, 0))
        self.axes.set_axis_off()

    def add_text(self, x: float, y: float, text: str, align: Alignment = "center") -> Text:
        """Draw `text` at (`x`, `y`) with the horizontal alignment `align`, and return it."""
        return self.axes.text(
            x, y, text, ha=align, va="center", size=FONT_SIZE, color=TEXT_COLOR, linespacing=1.3
        )

    def add_title(self, x: float, y: float, text: str, align: Alignment = "center") -> None:
        """Draw `text` in bold at (`x`, `y`), with the alignment `align`."""
        # The fallback font has no bold face, and matplotlib would log a warning about it.
        self.add_text(x, y, text, align).set(fontfamily="DejaVu Sans", fontweight="bold")

    def add_note(self, x: float, y: float, text: str, align: Alignment = "center") -> Text:
        """Draw the small annotation `text` at (`x`, `y`), aligned by `align`, and return it."""
        label = self.add_text(x, y, text, align)
        label.set(fontsize=SMALL_FONT_SIZE, color=LINE_COLOR)
        return label

    def add_footnote(self, *lines: str) -> None:
        """Draw `lines` as one note, centred at the bottom of the figure."""
        self.add_note(PAGE_WIDTH / 2, self.height - 6 - 8 * len(lines), "\n".join(lines))

    def add_tensor(self, x: float, y: float, name: str, shape: str = "") -> Box:
        """Draw `name` above its `shape`, centred at (`x`, `y`), and return their box."""
        labels = [self.add_text(x, y - SHAPE_HEIGHT / 2 if shape else y, name)]
        height = 17 * len(name.splitlines())
        if shape:
            labels.append(self.add_note(x, y + height / 2, shape))
            height += SHAPE_HEIGHT
        width = max(label.get_window_extent(self.renderer).width for label in labels)
        return Box(x, y, width + 10, height + 6)

    def add_block(
        self, x: float, y: float, text: str, role: Role, width: float = 0, shape: str = ""
    ) -> Box:
        """Draw a block in the colour of `role`, centred at (`x`, `y`), and return its box.

        It is at least `width` wide, and holds `text` above the `shape` of its output.
        """
        content = self.add_tensor(x, y, text, shape)
        box = Box(x, y, max(width, content.width + 8), content.height + 6)
        self._add_rectangle(box).set(facecolor=lighten_color(role.value), edgecolor=role.value)
        return box

    def add_token(
        self, x: float, y: float, token: str, role: Role | None = None, width: float = 54
    ) -> Box:
        """Draw `token` at (`x`, `y`) in a box of `width`, coloured by `role`; return the box."""
        self.add_text(x, y, token)
        box = Box(x, y, width, 24)
        rectangle = self._add_rectangle(box, radius=2)
        rectangle.set(facecolor="white", edgecolor=GREY, linewidth=0.8)
        if role:
            rectangle.set(facecolor=lighten_color(role.value), edgecolor=role.value)
        return box

    def add_tokens(
        self, x: float, y: float, text: str, role: Role | None = None, spacing: float = 60
    ) -> list[Box]:
        """Draw the words of `text` from (`x`, `y`), `spacing` apart, and return their boxes."""
        return [
            self.add_token(x + index * spacing, y, token, role, spacing - 6)
            for index, token in enumerate(text.split())
        ]

    def add_operator(self, x: float, y: float, symbol: Literal["+", "×"]) -> Box:
        """Draw the element-wise sum or product `symbol` at (`x`, `y`), and return its box."""
        radius = 10
        self.axes.add_patch(Circle((x, y), radius, facecolor="white", edgecolor=LINE_COLOR))
        for dx, dy in [(6, 0), (0, 6)] if symbol == "+" else [(4.5, 4.5), (4.5, -4.5)]:
            self.axes.plot([x - dx, x + dx], [y - dy, y + dy], color=TEXT_COLOR, linewidth=1.2)
        return Box(x, y, 2 * radius, 2 * radius)

    def add_junction(self, x: float, y: float) -> Box:
        """Draw a dot at (`x`, `y`), where an arrow branches, and return its box."""
        self.axes.add_patch(Circle((x, y), 3, color=LINE_COLOR))
        return Box(x, y)

    def add_group(self, left: float, top: float, right: float, bottom: float, title: str) -> Box:
        """Draw a panel with these four edges and `title` at its top left, and return its box."""
        box = Box((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
        self._add_rectangle(box, radius=9).set(
            facecolor="#F6F6F6", edgecolor="#BBBBBB", linewidth=0.8, zorder=0
        )
        self.add_title(left + 9, top + 14, title, "left")
        return box

    def add_bars(self, x: float, y: float, values: Sequence[float], role: Role) -> Box:
        """Draw the distribution `values` as a bar chart centred at (`x`, `y`); return its box."""
        width, height = 14 * len(values), 40
        for index, value in enumerate(values):
            corner = x - width / 2 + 14 * index + 1, y + height / 2
            bar_height = height * value / max(values)
            self.axes.add_patch(Rectangle(corner, 12, -bar_height, facecolor=role.value))
        return Box(x, y, width + 8, height + 8)

    def add_mask(self, x: float, y: float, mask: Sequence[Sequence[bool]]) -> None:
        """Draw the attention `mask` centred at (`x`, `y`), with its True entries filled."""
        size = 22
        left, top = x - size * len(mask[0]) / 2, y - size * len(mask) / 2
        for row, values in enumerate(mask):
            for column, is_visible in enumerate(values):
                color = lighten_color(Role.ATTENTION.value, 0.7) if is_visible else "white"
                corner = left + size * column, top + size * row
                self.axes.add_patch(Rectangle(corner, size, size, fc=color, ec=GREY, lw=0.6))

    def add_arrow(
        self, start: Box, end: Box, label: str = "", via: Sequence[Point] = (), dashed: bool = False
    ) -> None:
        """Draw an arrow, `dashed` or solid, from `start` through the points `via` to `end`.

        `label`, usually a shape, goes above or to the right of the longest segment.
        """
        points = route_arrow(start, end, via)
        arrow = FancyArrowPatch(
            path=Path(points), arrowstyle="-|>", mutation_scale=9, color=LINE_COLOR, linewidth=1
        )
        if dashed:
            arrow.set_linestyle((0, (3, 2)))
        self.axes.add_patch(arrow)
        if label:
            (x0, y0), (x1, y1) = max(pairwise(points), key=lambda ends: math.dist(*ends))
            if abs(x1 - x0) > abs(y1 - y0):
                self.add_note((x0 + x1) / 2, min(y0, y1) - 4, label).set(va="bottom")
            else:
                self.add_note(max(x0, x1) + 7, (y0 + y1) / 2, label, "left")

    def connect_boxes(self, *boxes: Box) -> None:
        """Draw an arrow from each of `boxes` to the next."""
        for start, end in pairwise(boxes):
            self.add_arrow(start, end)

    def _add_rectangle(self, box: Box, radius: float = 5) -> FancyBboxPatch:
        corner = box.x - box.width / 2, box.y - box.height / 2
        style = f"round,pad=0,rounding_size={radius}"
        rectangle = FancyBboxPatch(corner, box.width, box.height, boxstyle=style, linewidth=1.1)
        self.axes.add_patch(rectangle)
        return rectangle
