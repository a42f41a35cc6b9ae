import random

import pytest

from nmt_core.settings.presets import (
    PRESET_FIELDS,
    PRESETS,
    SizingInputs,
    autosize_settings,
    resolve_settings,
)

# FLOP/s, and whether the device is a GPU
LAPTOP = (9e10, False)
GPU = (2e13, True)


def resolve_flat(
    tokens=430_000, hardware=LAPTOP, character_count=100, preset="transformer", **options
):
    return resolve_settings(
        preset, SizingInputs(tokens, character_count, *hardware), options
    ).to_flat_dict()


def test_larger_budget_selects_a_larger_model_and_more_dropout():
    short = resolve_flat(minutes=1)
    long = resolve_flat(minutes=60)
    assert short["width"] < long["width"]
    assert short["dropout"] == 0 < long["dropout"]
    assert short["steps"] is long["steps"] is None


def test_corpus_size_limits_the_model_size_on_any_hardware():
    assert resolve_flat(30_000, GPU, minutes=60)["width"] == 96
    assert resolve_flat(10**8, GPU, minutes=600)["width"] == 512


def test_sizing_by_steps_is_independent_of_throughput():
    assert resolve_flat(hardware=(1e9, False), steps=900) == resolve_flat(
        hardware=(1e12, False), steps=900
    )


def test_the_default_budget_is_in_steps_and_follows_the_corpus():
    assert (
        300 == resolve_flat(500)["steps"] < resolve_flat(30_000)["steps"] < resolve_flat()["steps"]
    )


def test_epochs_size_the_model_independently_of_throughput():
    settings = resolve_flat(102_400, (1e9, False), epochs=10, batch_tokens=1024)
    assert settings == resolve_flat(102_400, (1e12, False), epochs=10, batch_tokens=1024)
    assert (settings["steps"], settings["minutes"]) == (1000, None)
    assert settings["dropout"] == 0.14  # 0.07 log2(10 / 2.5)
    assert resolve_flat(epochs=1)["width"] < resolve_flat(epochs=30)["width"]


def test_warmup_ends_within_a_short_budget_in_epochs():
    settings = resolve_flat(10_240, epochs=1)
    assert (settings["steps"], settings["warmup"]) == (10, 2)


def test_epochs_replace_the_steps_of_a_paper_preset():
    assert resolve_flat(4_096_000, preset="iwslt14", epochs=2)["steps"] == 2000


@pytest.mark.parametrize("unit", ["steps", "minutes"])
def test_epochs_and_another_budget_are_rejected(refused, unit):
    with refused("--epochs 2", f"--{unit} 3"):
        resolve_flat(epochs=2, **{unit: 3})


def test_augmented_model_is_sized_like_its_base():
    assert (
        resolve_flat(preset="deeplau").items()
        <= resolve_flat(preset="cs-nmt", base="deeplau").items()
    )


def test_preset_fields_are_exactly_the_autosized_settings():
    sized_settings = [
        autosize_settings(preset, SizingInputs(9999, 99, *LAPTOP), {})
        for preset in PRESETS.values()
    ]
    assert set().union(*sized_settings) == {*PRESET_FIELDS, "steps"}


def test_rotary_positions_require_a_large_corpus_and_compatible_overrides():
    assert (resolve_flat()["positions"], resolve_flat(30_000)["positions"]) == (
        "rotary",
        "sinusoidal",
    )
    assert (
        resolve_flat(position_scale=1)["positions"]
        == resolve_flat(width=12)["positions"]
        == "sinusoidal"
    )


def test_feed_forward_size_scales_with_an_overridden_width():
    assert resolve_flat(minutes=1, width=512)["feed_forward"] == 1024


def test_setting_of_another_family_is_rejected(refused):
    with refused("--preset luong has no --heads"):
        resolve_flat(preset="luong", heads=2)
    with refused("--preset transformer has no --cell"):
        resolve_flat(cell="gru")
    with refused("even --width"):
        resolve_flat(preset="bahdanau", width=7)


@pytest.mark.parametrize("seed", range(30))
def test_random_inputs_give_valid_settings_that_keep_the_overrides(seed):
    rng = random.Random(seed)
    budget = rng.choice(
        [
            {},
            {"epochs": 10.0 ** rng.randrange(-3, 3)},
            {"steps": 10 ** rng.randrange(7)},
            {"minutes": 10.0 ** rng.randrange(-2, 5)},
        ]
    )
    options = budget | dict(rng.sample([("width", 50), ("dropout", 0.4), ("batch_tokens", 7)], 2))
    character_count = rng.choice([2, 100, 6000])
    corpus_tokens = 10 ** rng.randrange(11)
    hardware = rng.choice([LAPTOP, GPU])
    settings = resolve_flat(
        corpus_tokens, hardware, character_count, rng.choice(list(PRESETS)), **options
    )
    assert options.items() <= settings.items()
    assert settings["vocab_size"] > character_count + 264
