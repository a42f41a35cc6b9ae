"""Update each chapter's .ipynb, with its toy outputs, from its .py source.

python -m nmt_core.course.notebooks [--force] [CHAPTER.py ...]
"""

import argparse
import os
from pathlib import Path
from typing import Any

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

from nmt_core.files import write_bytes

INSTALL_CELL = Path(__file__).with_name("install_cell.txt").read_text(encoding="utf-8").strip()


def get_notebook_path(source_path: Path) -> Path:
    """Return the path of the saved notebook. A solution's is under build/, and not committed."""
    directory = source_path.resolve().parent
    if directory.name == "solutions":
        directory = directory.parents[1] / "build" / "solutions"
    return directory / f"{source_path.stem}.ipynb"


def build_notebook(source_path: Path) -> NotebookNode:
    """Return the cells of `source_path` without outputs, with the install cell after the first."""
    notebook = jupytext.read(source_path)
    notebook.cells.insert(1, nbformat.v4.new_code_cell(INSTALL_CELL))
    return notebook


def _describe_cells(notebook: NotebookNode) -> list[tuple[str, str, list[str]]]:
    return [(cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in notebook.cells]


def _list_code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    """Return the code cells of `notebook`, other than the install cell."""
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [cell for cell in code_cells if cell.source != INSTALL_CELL]


def is_current(source_path: Path) -> bool:
    """Return whether the saved notebook has the same cells and tags as `source_path`."""
    notebook_path = get_notebook_path(source_path)
    if not notebook_path.exists():
        return False
    saved_cells = _describe_cells(jupytext.read(notebook_path))
    return saved_cells == _describe_cells(build_notebook(source_path))


def serialize_notebook(notebook: NotebookNode) -> bytes:
    """Return `notebook` as JSON, after removing from it whatever varies between executions."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        tags = cell.metadata.get("tags")
        cell.metadata = {"tags": tags} if tags else {}
        if tags and "hide-input" in tags:
            cell.metadata["jupyter"] = {"source_hidden": True}  # JupyterLab ignores the tag
        if cell.cell_type == "code":  # stderr holds the training log, with timings and paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return f"{nbformat.writes(notebook)}\n".encode()


def _save_notebook(notebook: NotebookNode, source_path: Path) -> None:
    notebook_path = get_notebook_path(source_path)
    notebook_path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(notebook_path, serialize_notebook(notebook))


def regenerate_notebook(source_path: Path) -> None:
    """Execute `source_path` in a fresh kernel, and save the notebook with its outputs."""
    notebook = build_notebook(source_path)
    resources: dict[str, Any] = {"metadata": {"path": source_path.parent}}
    client = NotebookClient(
        notebook, resources=resources, record_timing=False, coalesce_streams=True
    )
    client.execute()
    _save_notebook(notebook, source_path)


def copy_saved_outputs(notebook: NotebookNode, source_path: Path) -> int:
    """Give each code cell of `notebook` the outputs of the saved cell with the same code.

    Return the number of code cells that the saved notebook of `source_path` lacks.
    """
    notebook_path = get_notebook_path(source_path)
    saved_cells = _list_code_cells(jupytext.read(notebook_path)) if notebook_path.exists() else []
    missing_count = 0
    for cell in _list_code_cells(notebook):
        saved_sources = [saved_cell.source for saved_cell in saved_cells]
        if cell.source in saved_sources:
            saved_cell = saved_cells.pop(saved_sources.index(cell.source))
            cell.outputs = saved_cell.outputs
            cell.execution_count = saved_cell.execution_count
        else:
            missing_count += 1
    return missing_count


def update_markdown_cells(source_path: Path) -> bool:
    """Save `source_path` with the outputs of its saved notebook, if their code is the same.

    Return whether it was; otherwise the notebook is left unchanged.
    """
    notebook_path = get_notebook_path(source_path)
    if not notebook_path.exists():
        return False
    notebook = build_notebook(source_path)
    cells = _list_code_cells(notebook)
    saved_cells = _list_code_cells(jupytext.read(notebook_path))
    if [cell.source for cell in cells] != [cell.source for cell in saved_cells]:
        return False
    copy_saved_outputs(notebook, source_path)
    _save_notebook(notebook, source_path)
    return True


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Update notebooks from their .py sources.")
    parser.add_argument("paths", nargs="*", type=Path, help="default: all of chapters/*.py")
    parser.add_argument(
        "--force", "--all", action="store_true", help="execute even if no code cell has changed"
    )
    arguments = parser.parse_args(argv)
    if seed := os.environ.get("NMT_SEED"):
        parser.error(f"saved notebooks use the default seed, but NMT_SEED is {seed!r}; unset it")
    for path in arguments.paths:
        if path.suffix != ".py" or not path.is_file():
            parser.error(f"expected the .py source of a chapter, but got {str(path)!r}")

    for path in arguments.paths or sorted(Path("chapters").glob("[0-9]*.py")):
        if not arguments.force and is_current(path):
            print(f"{path}: up to date")
        elif not arguments.force and update_markdown_cells(path):
            print(f"{path}: code unchanged, outputs kept")
        else:
            print(f"{path}: executing", flush=True)
            regenerate_notebook(path)


if __name__ == "__main__":
    main()
