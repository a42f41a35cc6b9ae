"""Sphinx configuration. `-D nb_execution_mode=off` shows saved outputs instead of executing."""

from pathlib import Path

import yaml

TABLE_OF_CONTENTS = yaml.safe_load((Path(__file__).parent.parent / "book.yml").read_text())

project = html_title = TABLE_OF_CONTENTS["meta"]["title"]
author = "The nmt_core authors"
copyright = "2027, the nmt_core authors"

extensions = [
    "myst_nb",
    "sphinx_copybutton",
    "sphinx_external_toc",
    "sphinx-mathjax-offline",
    "nmt_core.course.book",
]
external_toc_path = "book.yml"
include_patterns = ["*.md", "docs/*.md", "chapters/**.py", "nmt_core/bundled/README.md"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes_action = "qe"  # quotes and ellipses only: the -- of an option is not a dash
myst_url_schemes = ["http", "https", "mailto", "source", "download"]  # see course/book/links.py

# course/book/chapter_pages.py has converted each .py source to a notebook's JSON.
nb_custom_formats = {".py": ["nbformat.reads", {"as_version": 4}]}
nb_execution_mode = "force"  # a cached notebook would be stale after an edit of the library
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_merge_streams = True
nb_output_stderr = "remove"  # the training log
nb_code_prompt_show = "Show the code"
nb_code_prompt_hide = "Hide the code"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": False,
    "use_fullscreen_button": False,
    # Otherwise a hidden navbar is rendered, and the theme binds its menu buttons instead.
    "navbar_persistent": [],
}
html_static_path = ["_static"]
html_css_files = ["book.css"]
html_js_files = ["book.js"]
html_copy_source = False
