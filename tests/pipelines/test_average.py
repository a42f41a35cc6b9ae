import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from nmt_core import Translator, average, train
from nmt_core.data.toy import corpus as toy
from nmt_core.pipelines.average import compute_weight_correlation

RELEASED_MODELS = Path(__file__).parents[1] / "formats/release-0.2.0/models"
PAIRS = toy.pairs(40), toy.pairs(2, "valid")
OPTIONS = {"src_lang": "en", "tgt_lang": "de", "steps": 2, "valid_every": 2, "batch_tokens": 128}
SMALL = OPTIONS | {"width": 8, "subwords": RELEASED_MODELS / "transformer"}


def load_model(directory):
    return Translator.load(directory, "cpu").model


def test_weight_correlation_matches_numpy_and_ignores_vectors_and_identical_matrices():
    torch.manual_seed(0)
    first, noise, shared = torch.randn(3, 5, 4)
    second = first + noise + 3
    models = (
        torch.nn.ParameterList([matrix, shared, shared, torch.randn(4)])
        for matrix in (first, second)
    )
    expected = np.corrcoef(first.flatten().numpy(), second.flatten().numpy())[0, 1]
    assert compute_weight_correlation(*models) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("preset", ["transformer", "bahdanau", "apt"])
def test_average_refuses_runs_with_different_seeds(preset, tmp_path, refused):
    options = SMALL | {"preset": preset}
    if preset == "apt":  # most matrices then belong to the shared, frozen language model
        options |= {"subwords": None, "source_lm": RELEASED_MODELS / "masked-lm"}
    # A parent directory that is named like a run's does not make these checkpoints of one run.
    paths = [tmp_path / "checkpoints" / name for name in ("first", "second")]
    for seed, path in enumerate(paths):
        train(*PAIRS, out=path, seed=seed, **options)
    with refused(*paths, "correlation", "ensemble"):
        average(paths, tmp_path / "mean")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


def test_average_accepts_fine_tuned_copies_of_a_released_model(tmp_path):
    paths = [RELEASED_MODELS / "transformer", tmp_path / "first", tmp_path / "second"]
    for seed, path in enumerate(paths[1:]):
        train(*PAIRS, out=path, init=paths[0], seed=seed, **OPTIONS)
    expected = sum(load_model(path).head.weight for path in paths) / 3
    torch.testing.assert_close(load_model(average(paths, tmp_path / "mean")).head.weight, expected)


def test_average_accepts_distant_checkpoints_only_within_their_run(tmp_path, refused):
    # With learning_rate * weight_decay = 1, each update replaces the previous weights.
    options = {"learning_rate": 1.0, "weight_decay": 1.0, "warmup": 0, "schedule": "constant"}
    options |= {"steps": 6, "keep": 3}
    run = train(*PAIRS, out=tmp_path / "run", **SMALL | options)
    early, *_, late = sorted(run.directory.glob("checkpoints/step-*"))
    expected = (load_model(early).head.weight + load_model(late).head.weight) / 2
    mean = average([early, late], tmp_path / "mean")
    torch.testing.assert_close(load_model(mean).head.weight, expected)
    with refused("correlation"):
        average([shutil.copytree(early, tmp_path / "copy"), late], tmp_path / "other")
