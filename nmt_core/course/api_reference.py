"""Generate docs/api.md from the signatures, docstrings and settings of `nmt_core`."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import Field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nmt_core
from nmt_core.models.registry import FAMILIES
from nmt_core.settings.base import UNBOUNDED, get_choices, get_declared_fields, get_value_type
from nmt_core.settings.cost import CostSettings
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.presets import PRESET_FIELDS
from nmt_core.settings.search import SearchSettings
from nmt_core.settings.system import RerankSettings, SystemSettings
from nmt_core.settings.training import SETTINGS_GROUPS
from nmt_core.settings.word_lm import EvaluationSettings, Word2VecSettings
from nmt_core.settings.word_lm_presets import (
    LM_PRESET_FIELDS,
    LM_SETTINGS_GROUPS,
    SUBWORD_ONLY_FIELDS,
)
from nmt_core.training.run import Run


class SettingsSection(NamedTuple):
    """The keywords that `callers` take through their `**` parameter."""

    title: str
    callers: Sequence[str]  # exports; a class stands for its methods
    groups: Sequence[Any]
    preset_fields: Collection[str] = ()  # their defaults depend on the preset

    @property
    def link(self) -> str:
        return f"[{self.title.lower()}](#{self.title.lower().replace(' ', '-')})"


WORD_LM_SECTION = SettingsSection(
    "Word language model settings",
    ["train_lm"],
    [*LM_SETTINGS_GROUPS, HeadSettings],
    LM_PRESET_FIELDS,
)
SETTINGS_SECTIONS = (
    SettingsSection("Search settings", ["Translator", "translate_file"], [SearchSettings]),
    SettingsSection(
        "Training settings",
        ["train", "train_language_model", "cost", "system", "plan_system"],
        SETTINGS_GROUPS,
        PRESET_FIELDS,
    ),
    SettingsSection("System settings", ["system", "plan_system"], [SystemSettings, RerankSettings]),
    SettingsSection("Cost settings", ["cost"], [CostSettings]),
    WORD_LM_SECTION,
    SettingsSection("Perplexity settings", ["perplexity"], [EvaluationSettings]),
)
INTERNAL_MEMBERS = {
    "Run.lock_directory",
    "Run.state_directory",
    "Run.update_record",
    "Translator.from_bundle",
    "Translator.require_feature",
    "WordFolder.save",
}


def parse_docstring(docstring: str) -> tuple[str, dict[str, str], str]:
    """Split a Google-style `docstring` into its summary, its `Args:` by name, and the rest."""
    descriptions = {}
    remainder = []
    # A section is an unindented heading such as "Returns:", and the indented lines below it.
    parts = re.split(r"^(\w+):\n((?:(?: {4}.*)?\n)*)", f"{docstring}\n", flags=re.MULTILINE)
    for heading, body, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        body = textwrap.dedent(body).strip()
        if heading == "Args":
            for entry in re.split(r"\n(?=\S)", body):
                names, _, description = entry.partition(":")
                for name in names.split(","):
                    descriptions[name.strip(" *")] = " ".join(description.split())
        else:
            remainder.append(f"**{heading}:** {' '.join(body.split())}")
        remainder.append(text.strip())
    return parts[0].strip(), descriptions, "\n\n".join(filter(None, remainder))


def _parse_definition(definition: Any) -> Any:
    """Return the syntax tree of a function or class, where type aliases keep their names."""
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def _format_annotation(node: ast.expr) -> str:
    """Return the source of the annotation `node`, without the quotes of a forward reference."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ast.unparse(node)


def _get_annotations(function: Any) -> dict[str, str]:
    """Return the annotations of `function` as written, by parameter name and "return"."""
    tree = _parse_definition(function)
    annotations = {
        node.arg: node.annotation for node in ast.walk(tree.args) if isinstance(node, ast.arg)
    }
    annotations["return"] = tree.returns
    return {name: _format_annotation(node) for name, node in annotations.items() if node}


def _format_source_link(definition: Any) -> str:
    library_directory = Path(nmt_core.__file__).parent
    path = Path(inspect.getfile(definition)).relative_to(library_directory).as_posix()
    return f"[{path}](../nmt_core/{path})"


def _format_signature(name: str, function: Any, parameters: list[inspect.Parameter]) -> str:
    unannotated = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return_type = _get_annotations(function)["return"]
    call = f"{name}{inspect.Signature(unannotated)}"
    lines = textwrap.wrap(call, 76, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(["```python", *lines]) + f" -> {return_type}\n```"


def _format_function(name: str, function: Any, heading_level: int) -> Iterator[str]:
    """Yield the heading, signature, docstring and parameter list of `function`."""
    summary, descriptions, remainder = parse_docstring(inspect.getdoc(function) or "")
    annotations = _get_annotations(function)
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    items = []
    for parameter in parameters:
        description = descriptions.get(parameter.name, "")
        if parameter.kind is parameter.VAR_KEYWORD:
            caller = name.partition(".")[0]
            links = [section.link for section in SETTINGS_SECTIONS if caller in section.callers]
            if links:
                description = f"{description} See the {' and the '.join(links)}.".strip()
            label = f"`**{parameter.name}`"
        elif parameter.default is parameter.empty:
            label = f"**{parameter.name}** (`{annotations[parameter.name]}`)"
        else:
            default = f"default `{parameter.default!r}`"
            label = f"**{parameter.name}** (`{annotations[parameter.name]}`, {default})"
        items.append(f"- {label}: {description}" if description else f"- {label}")
    yield f"{'#' * heading_level} `{name}`"
    yield _format_signature(name, function, parameters)
    yield from filter(None, [summary, "\n".join(items), remainder])


def _iter_public_members(name: str, cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the documented methods and properties of `cls`, with their qualified names."""
    for member_name in vars(cls):
        member = getattr(cls, member_name, None)
        is_public = member_name == "__call__" or not member_name.startswith("_")
        is_callable = isinstance(member, property) or inspect.isroutine(member)
        qualified_name = f"{name}.{member_name}"
        if is_public and is_callable and member.__doc__ and qualified_name not in INTERNAL_MEMBERS:
            yield qualified_name, member


def _format_class_summary(cls: type) -> Iterator[str]:
    """Yield the docstring of `cls`, and its constructor's arguments or its fields."""
    tree = _parse_definition(cls)
    summary, descriptions, remainder = parse_docstring(ast.get_docstring(tree) or "")
    annotations = {}
    if is_dataclass(cls) or issubclass(cls, tuple):
        for node in tree.body:
            if isinstance(node, ast.AnnAssign):
                annotations[ast.unparse(node.target)] = ast.unparse(node.annotation)
    elif descriptions:
        annotations = _get_annotations(vars(cls)["__init__"])
        del annotations["return"]
    items = []
    for name, annotation in annotations.items():
        label = f"- **{name}** (`{annotation}`)"
        items.append(f"{label}: {descriptions[name]}" if name in descriptions else label)
    yield from filter(None, [summary, "\n".join(items), remainder])


def _format_class(name: str, cls: type) -> Iterator[str]:
    yield f"### `{name}`"
    yield from _format_class_summary(cls)
    for qualified_name, member in _iter_public_members(name, cls):
        if isinstance(member, property):
            yield f"#### `{qualified_name}`"
            property_type = _get_annotations(member.fget)["return"]
            yield f"Property of type `{property_type}`. {inspect.getdoc(member)}"
        else:
            yield from _format_function(qualified_name, member, heading_level=4)


def _format_setting(spec: Field[Any], preset_fields: Collection[str]) -> str:
    value_type = get_value_type(spec)
    if choices := get_choices(spec):
        details = [f"one of {', '.join(f'`{choice!r}`' for choice in choices)}"]
    else:
        details = [f"`{value_type.__name__}`"]
    if value_type in (int, float) and spec.metadata["minimum"] != 0:
        details.append(f"at least {spec.metadata['minimum']}")
    if spec.metadata["exclusive_maximum"] < UNBOUNDED:
        details.append(f"below {spec.metadata['exclusive_maximum']}")
    is_from_preset = spec.name in preset_fields
    details.append("default set by the preset" if is_from_preset else f"default `{spec.default!r}`")
    help_text = re.sub(r"([*<\[$])", r"\\\1", spec.metadata["help"].replace("%%", "%"))
    return f"- **{spec.name}** ({', '.join(details)}): {help_text}"


def _format_settings_section(section: SettingsSection) -> Iterator[str]:
    yield f"### {section.title}"
    yield f"Keywords of {', '.join(f'`{caller}`' for caller in section.callers)}."
    for group in section.groups:
        specs = get_declared_fields(group)
        if section is WORD_LM_SECTION:
            # Word2VecSettings declares `width` again, and the rest apply to subword models only.
            omitted = {"width"} if group is Word2VecSettings else SUBWORD_ONLY_FIELDS
            specs = [spec for spec in specs if spec.name not in omitted]
        if not specs:
            continue
        if len(section.groups) > 1:
            yield f"#### {group.__doc__.splitlines()[0].rstrip('.')}"
        if section.groups is SETTINGS_GROUPS:
            families = [
                f"`{name}`"
                for name, family in FAMILIES.items()
                if issubclass(family.settings_class, group)
                and family.settings_class.__module__.startswith("nmt_core.")  # not plug-ins
            ]
            if families:
                yield f"Model families: {', '.join(families)}."
        yield "\n".join(_format_setting(spec, section.preset_fields) for spec in specs)


def _find_alias_source(name: str, module: Any) -> str | None:
    """Return the right-hand side of the assignment to `name`, following imports from `module`."""
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.unparse(node.value)
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("nmt_core."):
            imported_module = sys.modules[str(node.module)]
            if name in [alias.name for alias in node.names]:
                return _find_alias_source(name, imported_module)
    return None


def _format_types(exports: dict[str, Any]) -> Iterator[str]:
    """Yield the type aliases and the library's classes that the signatures of `exports` name."""
    functions = [export for export in exports.values() if inspect.isfunction(export)]
    for name, export in exports.items():
        if inspect.isclass(export):
            members = (member for _, member in _iter_public_members(name, export))
            functions += filter(inspect.isroutine, members)
    aliases: dict[str, str] = {}
    classes: dict[str, type] = {}
    for function in functions:
        module = sys.modules[function.__module__]
        names = set(re.findall(r"\w+", " ".join(_get_annotations(function).values())))
        for name in names - exports.keys() - aliases.keys() - classes.keys():
            value = getattr(module, name, None)
            if inspect.isclass(value) and value.__module__.startswith("nmt_core."):
                classes[name] = value
            elif value is not None and (source := _find_alias_source(name, module)):
                aliases[name] = source
    yield "### Aliases"
    yield "\n".join(f"- **{name}**: `{aliases[name]}`" for name in sorted(aliases))
    for name in sorted(classes):
        yield f"### `{name}`"
        yield from _format_class_summary(classes[name])
        yield f"Source: {_format_source_link(classes[name])}"


def build_api_reference() -> Iterator[str]:
    """Yield the Markdown blocks of the API reference."""
    exports = {name: getattr(nmt_core, name) for name in nmt_core.__all__} | {"Run": Run}
    yield "## Functions"
    for name, export in sorted(exports.items()):
        if not inspect.isclass(export):
            yield from _format_function(name, export, heading_level=3)
            yield f"Source: {_format_source_link(export)}"
    yield "## Classes"
    for name, export in sorted(exports.items()):
        if inspect.isclass(export):
            yield from _format_class(name, export)
    yield "## Settings"
    for section in SETTINGS_SECTIONS:
        yield from _format_settings_section(section)
    yield "## Types"
    yield from _format_types(exports)
