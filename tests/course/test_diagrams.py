"""Every diagram renders, and its measured layout has no collisions."""

import io
from itertools import combinations

import pytest
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from nmt_core.course import diagrams
from nmt_core.course.diagrams.canvas import Box, Canvas, Role, route_arrow

DIAGRAM_NAMES = [name for name in diagrams.__all__ if name.startswith("draw_")]


def contains_extent(outer, inner):
    return outer.contains(*inner.min) and outer.contains(*inner.max)


def find_layout_errors(figure):
    """Return a message for each collision or clipped element in `figure`."""
    (axes,) = figure.axes
    labels = [(text.get_text(), text.get_window_extent()) for text in axes.texts if text.get_text()]
    boxes = [patch for patch in axes.patches if isinstance(patch, FancyBboxPatch)]
    arrows = [patch for patch in axes.patches if isinstance(patch, FancyArrowPatch)]
    arrow_paths = [arrow.get_path().transformed(axes.transData) for arrow in arrows]
    polylines = [line for path in arrow_paths for line in path.to_polygons(closed_only=False)]
    box_extents = [box.get_window_extent() for box in boxes]
    block_extents = [box.get_window_extent() for box in boxes if box.get_zorder() > 0]
    errors = []
    for (first, first_extent), (second, second_extent) in combinations(labels, 2):
        if first_extent.padded(-0.5).overlaps(second_extent):
            errors.append(f"{first!r} overlaps {second!r}")
    for text, extent in labels:
        if not contains_extent(figure.bbox, extent):
            errors.append(f"{text!r} leaves the canvas")
        # A block hides the edge of any group panel behind it.
        is_in_block = any(contains_extent(block, extent) for block in block_extents)
        visible_boxes = block_extents if is_in_block else box_extents
        if any(box.overlaps(extent) and not contains_extent(box, extent) for box in visible_boxes):
            errors.append(f"{text!r} crosses the edge of a box")
        if any(Path(line).intersects_bbox(extent.padded(-1), filled=False) for line in polylines):
            errors.append(f"{text!r} is crossed by an arrow")
    for extent in box_extents:
        if not contains_extent(figure.bbox, extent):
            errors.append(f"the box at {extent.bounds} leaves the canvas")
    return errors


@pytest.mark.parametrize("name", DIAGRAM_NAMES)
def test_diagram_renders_at_page_width_without_collisions(name):
    figure = getattr(diagrams, name)()
    figure.savefig(io.BytesIO(), format="png")
    assert figure.bbox.width == 750
    assert min(text.get_fontsize() for text in figure.axes[0].texts) >= 8.5
    assert find_layout_errors(figure) == []


def test_layout_check_detects_each_kind_of_collision():
    canvas = Canvas(200)
    canvas.add_text(100, 20, "first")
    canvas.add_text(105, 22, "second")
    canvas.add_text(745, 20, "clipped")
    canvas.add_token(100, 80, "overflowing", width=30)
    canvas.add_text(300, 150, "crossed")
    canvas.add_arrow(Box(200, 150), Box(400, 150))
    assert find_layout_errors(canvas.figure) == [
        "'first' overlaps 'second'",
        "'clipped' leaves the canvas",
        "'overflowing' crosses the edge of a box",
        "'crossed' is crossed by an arrow",
    ]


def test_block_grows_to_fit_its_text():
    canvas = Canvas(100)
    box = canvas.add_block(375, 50, "a long label\non two lines", Role.LAYER, 10, "[B, T, D]")
    assert box.width > 10
    assert find_layout_errors(canvas.figure) == []


def test_arrow_between_stacked_boxes_is_vertical_at_the_narrower_box():
    narrow, wide = Box(30, 100, 20, 20), Box(100, 20, 200, 20)
    assert route_arrow(narrow, wide, []) == [(30, 90), (30, 30)]
    assert route_arrow(wide, narrow, []) == [(30, 30), (30, 90)]
