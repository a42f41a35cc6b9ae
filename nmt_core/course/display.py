"""Output that is HTML or an image in a notebook, and plain text in a script."""

import html
import inspect
import io
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure
from tabulate import tabulate


class HTMLRenderable(Protocol):
    """An object with Jupyter's HTML representation, whose `str` is its plain text."""

    def _repr_html_(self) -> str: ...


def is_notebook() -> bool:
    """Return whether the code runs in a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _display_output(
    text: str, mime_bundle: dict[str, Any], metadata: dict[str, Any] | None = None
) -> None:
    """Display `mime_bundle` in a notebook, or print `text` in a script."""
    if is_notebook():
        display = sys.modules["IPython"].display.display
        display(mime_bundle | {"text/plain": text}, metadata=metadata, raw=True)
    else:
        print(text, end="\n\n")


def note(text: str) -> None:
    """Show `text`, a caption or a sentence with computed numbers. Markup in it is escaped."""
    markup = f'<p class="caption tex2jax_ignore"><em>{html.escape(text)}</em></p>'
    _display_output(text, {"text/html": markup})


def table(rows: Sequence[Mapping[str, Any]], caption: str = "") -> None:
    """Show `rows` as a table whose column headings are their keys, followed by `caption`."""
    text = tabulate(rows, "keys", "simple", disable_numparse=True)
    markup = str(tabulate(rows, "keys", "html", disable_numparse=True))
    markup = markup.replace("<table>", '<table class="table tex2jax_ignore">')
    _display_output(text, {"text/html": markup})
    if caption:
        note(caption)


def show_source(*definitions: Any) -> None:
    """Show the current source code of `definitions`, which are functions or classes."""
    for definition in definitions:
        location = f"{definition.__module__.replace('.', '/')}.py: {definition.__qualname__}"
        code = textwrap.dedent(inspect.getsource(definition))
        _display_output(f"[{location}]", {"text/markdown": f"```python\n# {location}\n{code}```"})


def show_html(renderable: HTMLRenderable, caption: str) -> None:
    """Show `renderable` as HTML in a notebook and as text in a script, followed by `caption`."""
    _display_output(str(renderable), {"text/html": renderable._repr_html_()})
    note(caption)


def show_figure(figure: Figure, path: Path, caption: str, alt: str | None = None) -> None:
    """Save `figure` as a PNG file at `path`, and show it with the alt text `alt` or `caption`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    image = buffer.getvalue()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image)
    text = f"[figure: {path.name if is_notebook() else path}]"
    _display_output(text, {"image/png": image}, {"image/png": {"alt": alt or caption}})
    note(caption)
