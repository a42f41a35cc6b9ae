import inspect
import re

import pytest

import nmt_core
from nmt_core.course.api_reference import build_api_reference, parse_docstring
from nmt_core.settings.base import Settings, get_field_names


@pytest.fixture(scope="module")
def sections():
    """The text of the API reference, by heading."""
    parts = re.split(r"^#+ (.*)", "\n\n".join(build_api_reference()), flags=re.MULTILINE)
    texts = {}
    for heading, text in zip(parts[1::2], parts[2::2], strict=True):
        texts[heading.strip("`")] = texts.get(heading.strip("`"), "") + text
    return texts


def test_parse_docstring_separates_arguments_from_other_sections():
    docstring = (
        "Summary.\n\nDetails:  inline.\n\nArgs:\n    first: One line: a colon,\n"
        "        and another.\n    **rest: Keywords.\n\nReturns:\n    A value.\n\nA remark."
    )
    assert parse_docstring(docstring) == (
        "Summary.\n\nDetails:  inline.",
        {"first": "One line: a colon, and another.", "rest": "Keywords."},
        "**Returns:** A value.\n\nA remark.",
    )


@pytest.mark.parametrize("name", [name for name in nmt_core.__all__ if name.islower()])
def test_every_parameter_has_its_type_and_default(sections, name):
    for parameter in inspect.signature(getattr(nmt_core, name)).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            assert f"- `**{parameter.name}`" in sections[name]
            continue
        is_required = parameter.default is parameter.empty
        default = "" if is_required else re.escape(f", default `{parameter.default!r}`")
        assert re.search(rf"\*\*{parameter.name}\*\* \(`[^`]+`{default}\)", sections[name])


def test_translate_links_to_the_search_settings(sections):
    assert "(#search-settings)" in sections["Translator.translate"]
    assert "**beam** (`int`, at least 1, below 1001, default `5`)" in sections["Search settings"]


def iter_subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_every_built_in_setting_is_listed(sections):
    text = "".join(sections.values())
    built_in_groups = [
        group for group in iter_subclasses(Settings) if group.__module__.startswith("nmt_core.")
    ]
    assert {
        name for name in get_field_names(*built_in_groups) if f"**{name}**" not in text
    } == set()
