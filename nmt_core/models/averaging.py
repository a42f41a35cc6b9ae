"""Checkpoint averaging: the checkpoints that a run keeps, and the mean of several models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from nmt_core.data.arguments import parse_path, parse_paths
from nmt_core.errors import UserError
from nmt_core.files import PathLike, read_json
from nmt_core.models.serialization import ModelBundle, diff_architectures, merge_text_configs

StateDict = Mapping[str, Tensor]
ModelPaths = PathLike | Sequence[PathLike]
CHECKPOINTS_DIRECTORY = "checkpoints"
SCORES_FILE = "scores.json"


def average_state_dicts(state_dicts: Iterable[StateDict]) -> dict[str, Tensor]:
    """Return the mean of each tensor, summed in float64 over one of `state_dicts` at a time."""
    sums: dict[str, Tensor] = {}
    count = 0
    for state_dict in state_dicts:
        sums = {name: sums.get(name, 0) + tensor.double() for name, tensor in state_dict.items()}
        count += 1
    return {name: (sums[name] / count).to(tensor.dtype) for name, tensor in state_dict.items()}


def average_models(paths: Sequence[PathLike]) -> ModelBundle:
    """Return the mean of the models at `paths`, which must share an architecture and vocabulary.

    The mean is a good model only if they descend from one run.
    """
    bundle = ModelBundle.load(paths[0])
    text_configs = {}
    target_vocab_mask = bundle.model.head.bias == 0  # True for the tokens seen in targets

    def load_compatible_weights(path: PathLike) -> StateDict:
        other = ModelBundle.load(path)
        text_configs[str(path)] = other.text
        merge_text_configs(text_configs, "averaged")
        prefix = f"{paths[0]} and {path} cannot be averaged"
        if differing_flags := diff_architectures(bundle.model.settings, other.model.settings):
            raise UserError(f"{prefix}: they differ in {differing_flags}")
        other_mask = other.model.head.bias == 0
        adds_tokens = (other_mask & ~target_vocab_mask).any()
        lacks_tokens = (target_vocab_mask & ~other_mask).any()
        if adds_tokens and lacks_tokens:  # fine-tuning only ever adds tokens
            raise UserError(f"{prefix}: their targets differed, and each has tokens of its own")
        target_vocab_mask.logical_or_(other_mask)
        return other.model.state_dict()

    bundle.model.load_state_dict(average_state_dicts(map(load_compatible_weights, paths)))
    bundle.model.head.restrict_vocabulary(target_vocab_mask)
    return replace(bundle, text=merge_text_configs(text_configs, "averaged"))


def get_checkpoint_directory(run_directory: PathLike, step: int) -> Path:
    """Return the model directory of the checkpoint that `run_directory` keeps for `step`."""
    return Path(run_directory, CHECKPOINTS_DIRECTORY, f"step-{step:06}")


def select_checkpoint_steps(scores: Mapping[int, float], criterion: str, count: int) -> list[int]:
    """Return, in ascending order, `count` of the steps that `scores` maps to validation scores.

    `criterion` is "last" or "best". Of two equal scores, the later step is the better.
    """
    if criterion == "best":
        ranked_steps = sorted(scores, key=lambda step: (scores[step], step))
    else:
        ranked_steps = sorted(scores)
    return sorted(ranked_steps[-count:])


def checkpoints(run: PathLike, *, last: int | None = None, best: int | None = None) -> list[Path]:
    """Return the model directories of some of a run's kept checkpoints, in the order of training.

    Args:
        run: The output directory of a run that was trained with `keep`.
        last: The number of most recent checkpoints to select.
        best: The number of checkpoints with the highest validation BLEU, instead of `last`.
    """
    if last is not None and best is None:
        criterion, count = "last", last
    elif best is not None and last is None:
        criterion, count = "best", best
    else:
        raise UserError(f"expected either --last or --best, but got last={last}, best={best}")
    run = parse_path(run, "run")
    scores_path = Path(run, CHECKPOINTS_DIRECTORY, SCORES_FILE)
    if not scores_path.exists():
        raise UserError(f"{run} has kept no checkpoints; train it with --keep")
    record = read_json(scores_path)
    scores = dict(record["bleu"])
    max_count = min(record["keep"], len(scores))
    if not 1 <= count <= max_count:
        raise UserError(f"--{criterion} must be from 1 to {max_count} for {run}, not {count}")
    steps = select_checkpoint_steps(scores, criterion, count)
    return [get_checkpoint_directory(run, step) for step in steps]


def resolve_model_paths(
    models: ModelPaths, last: int | None = None, best: int | None = None, *, name: str = "model"
) -> list[PathLike]:
    """Return the paths of `models` or, with `last` or `best`, of that run's `checkpoints`.

    `name` is the caller's parameter, for error messages.
    """
    paths = parse_paths(models, name)
    if not paths:
        raise UserError(f"{name} is empty, expected at least one model")
    if last is None and best is None:
        return paths
    if len(paths) > 1:
        raise UserError(
            f"--last and --best select among the checkpoints of one run, but got {len(paths)} paths"
        )
    return list(checkpoints(paths[0], last=last, best=best))
