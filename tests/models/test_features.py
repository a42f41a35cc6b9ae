"""Every family against every feature."""

import ast
from pathlib import Path

import pytest

import nmt_core
from nmt_core.models.registry import FAMILIES
from nmt_core.settings.features import Feature, require_feature

LIBRARY = Path(nmt_core.__file__).parent
TRANSLATION_FAMILIES = [
    name
    for name, family in FAMILIES.items()
    if Feature.TRANSLATION in family.settings_class.features
]


def list_supporting_families(feature):
    return [
        name
        for name, family in FAMILIES.items()
        if family.settings_class().supports_feature(feature)
    ]


def format_names(names):
    return ", ".join(f"`{name}`" for name in names)


def format_feature_row(feature):
    supported = list_supporting_families(feature)
    unsupported = [name for name in TRANSLATION_FAMILIES if name not in supported]
    if len(unsupported) > len(TRANSLATION_FAMILIES) / 2:
        families = format_names(supported)
    else:
        families = "all translation families"
        if unsupported:
            families += f" except {format_names(unsupported)}"
        if language_models := [name for name in supported if name not in TRANSLATION_FAMILIES]:
            families += f"; also {format_names(language_models)}"
    description = " ".join(
        word.replace(word.strip("(),;"), f"`{word.strip('(),;')}`") if "--" in word else word
        for word in feature.description.split()
    )
    return f"| {description} | {families} |"


def build_feature_table():
    return "\n".join(["| Use | Families |", "|---|---|", *map(format_feature_row, Feature)])


def test_manual_has_the_current_feature_table():
    assert build_feature_table() in (LIBRARY.parent / "docs/models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_feature_is_supported_or_refused_with_its_cause(name, refused):
    settings = FAMILIES[name].settings_class()
    for feature in Feature:
        if settings.supports_feature(feature):
            require_feature(settings, feature)
        else:
            with refused(feature.description, feature.requirement, "my-model has "):
                require_feature(settings, feature, "my-model")


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (Feature.EXPORT, ["transformer"]),
        (Feature.ITERATIVE_REFINEMENT, ["cmlm"]),
        (Feature.NOISY_PARALLEL_DECODING, ["nat", "cmlm"]),
        (Feature.SEGMENTS, ["recoversat"]),
    ],
)
def test_specialized_features_have_the_expected_families(feature, expected):
    assert list_supporting_families(feature) == expected


def test_a_setting_can_rule_out_a_feature(refused):
    with refused("exporting", "components=2"):
        require_feature(FAMILIES["transformer"].settings_class(components=2), Feature.EXPORT)


def test_no_code_outside_models_and_settings_tests_a_familys_class_or_name():
    class_names = {family.settings_class.__name__ for family in FAMILIES.values()}
    class_names |= {family.build_model.__qualname__.split(".")[0] for family in FAMILIES.values()}
    violations = []
    for path in LIBRARY.rglob("*.py"):
        if path.parent.name in ("models", "settings"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_type_test = isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "isinstance",
                "issubclass",
            )
            if not is_type_test and not isinstance(node, ast.Compare):
                continue
            for operand in ast.walk(node):
                is_class = isinstance(operand, ast.Name) and operand.id in class_names
                is_name = isinstance(operand, ast.Constant) and operand.value in FAMILIES
                if is_class or is_name:
                    violations.append(f"{path.relative_to(LIBRARY)}: {ast.unparse(node)}")
    assert violations == []
