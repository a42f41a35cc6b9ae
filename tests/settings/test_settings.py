import pytest

from nmt_core.settings.base import get_declared_fields
from nmt_core.settings.training import SETTINGS_GROUPS, RunSettings, load_overrides


def test_setting_names_are_unique_across_groups():
    names = [spec.name for group in SETTINGS_GROUPS for spec in get_declared_fields(group)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widht": 8}, "did you mean 'width'"),
        ({"width": 2.5}, "--width must be an integer"),
        ({"width": True}, "--width must be an integer"),
        ({"dropout": 1}, "--dropout must be a number of at least 0 and below 1"),
        ({"minutes": float("nan")}, "--minutes must be"),
        ({"minutes": "4"}, "--minutes must be"),
        ({"steps": 0}, "--steps must be"),
        ({"seed": 10**400}, "--seed must be"),
        ({"optimiser": "lion"}, "one of muon, adamw"),
        ({"tie_embeddings": "no"}, "true or false"),
        ({"steps": 1, "minutes": 1}, "not both"),
        ({"width": 10, "heads": 4}, "--heads 4 must divide --width 10"),
        (
            {"width": 12, "heads": 4, "positions": "rotary"},
            "requires an even --width / --heads, not 3",
        ),
    ],
)
def test_invalid_setting_is_named_in_the_error(refused, options, message):
    with refused(message):
        RunSettings.from_flat(load_overrides(None, options))


def test_options_override_a_config_file_with_bom_and_crlf(file):
    config = file(
        "c.toml", "\ufeffwidth = 64\r\nbatch-tokens = 99\r\ndropout = 0.2\r\nsteps = 5\r\n"
    )
    overrides = load_overrides(config, {"dropout": 0.3, "minutes": 1, "seed": None})
    assert overrides == {"width": 64, "batch_tokens": 99, "dropout": 0.3, "minutes": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [("width = ", "Invalid"), ("widht = 1", "width"), ("[model]\nwidth = 1", "heading [model]")],
)
def test_invalid_config_error_names_the_file(file, refused, text, message):
    with refused("c.toml", message):
        load_overrides(file("c.toml", text), {})
