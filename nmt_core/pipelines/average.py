"""Averaging the weights of saved models into a new one."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from torch import nn

from nmt_core.data.arguments import parse_path
from nmt_core.errors import UserError
from nmt_core.files import PathLike, create_directory_atomically
from nmt_core.models.averaging import (
    CHECKPOINTS_DIRECTORY,
    ModelPaths,
    average_models,
    resolve_model_paths,
)
from nmt_core.models.serialization import ModelBundle, find_model_directory

# Runs with different seeds measure about 0, and fine-tuned copies over 0.9. See docs/techniques.md.
MIN_WEIGHT_CORRELATION = 0.5


def average(
    models: ModelPaths, out: PathLike, *, last: int | None = None, best: int | None = None
) -> Path:
    """Save the mean of several models' weights, and return the path `out`.

    Models from unrelated runs raise `UserError`.

    Args:
        models: The models to average; with `last` or `best`, one run that kept checkpoints.
        out: The output directory, which must not exist.
        last: The number of the run's most recent checkpoints to average.
        best: The number of its checkpoints with the highest validation BLEU, instead of `last`.
    """
    output_directory = Path(parse_path(out, "out"))
    with create_directory_atomically(output_directory) as directory:
        paths = resolve_model_paths(models, last, best, name="models")
        bundle = average_models(paths)  # checks that the architectures and vocabularies match
        require_related_models(paths)
        bundle.save(directory)
    return output_directory


def require_related_models(paths: Sequence[PathLike]) -> None:
    """Raise `UserError` unless all `paths` share a run, or correlated weights, with the first.

    Separate runs assign different features to the same hidden unit, so their mean computes neither.
    """
    first_model = ModelBundle.load(paths[0]).model
    for path in paths[1:]:
        if find_run_directory(path) == find_run_directory(paths[0]):
            continue
        correlation = compute_weight_correlation(first_model, ModelBundle.load(path).model)
        if correlation < MIN_WEIGHT_CORRELATION:
            raise UserError(
                f"{paths[0]} and {path} cannot be averaged: their weights have correlation "
                f"{correlation:.2f}, expected at least {MIN_WEIGHT_CORRELATION}. "
                "Pass separate runs to nmt translate as an ensemble"
            )


def find_run_directory(path: PathLike) -> Path:
    """Return the run directory of the kept checkpoint `path`, or else the model's own directory."""
    directory = find_model_directory(path).resolve()
    is_checkpoint = directory.parent.name == CHECKPOINTS_DIRECTORY and directory.match("step-*")
    return directory.parent.parent if is_checkpoint else directory


@torch.no_grad()
def compute_weight_correlation(first: nn.Module, second: nn.Module) -> float:
    """Return the median Pearson correlation of corresponding matrices in `first` and `second`.

    Identical matrices are left out, because unrelated runs can share a frozen language model.
    Vectors are left out, because biases and normalization gains start equal in every run.
    """
    correlations = [
        float(torch.cosine_similarity((a - a.mean()).flatten(), (b - b.mean()).flatten(), dim=0))
        for a, b in zip(first.parameters(), second.parameters(), strict=True)
        if a.dim() > 1 and not a.equal(b)
    ]
    return median(correlations) if correlations else 1.0
