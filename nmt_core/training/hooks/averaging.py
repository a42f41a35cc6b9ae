"""Hooks for weight averaging: an exponential moving average, and checkpoints kept on disk."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from nmt_core.data.checkpointable import validate_state_keys
from nmt_core.files import remove_own_files, write_json
from nmt_core.models.averaging import (
    CHECKPOINTS_DIRECTORY,
    SCORES_FILE,
    StateDict,
    average_models,
    get_checkpoint_directory,
    select_checkpoint_steps,
)
from nmt_core.models.serialization import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, ModelBundle
from nmt_core.training.trainer import Hook, Trainer

STEP_DIRECTORY_GLOB = "step-" + 6 * "[0-9]"


class EMAHook(Hook):
    """Keeps in `weights` an exponential moving average θ' of the weights θ of `model`.

    θ' starts as θ. After each update, θ' ← `decay` θ' + (1 - `decay`) θ.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        # Hold the parameters themselves, not views of their storage: cuDNN moves an RNN's weights
        # to a new buffer whenever it flattens them.
        self.model_state = model.state_dict(keep_vars=True)
        self.decay = decay
        self.weights = {name: tensor.detach().clone() for name, tensor in self.model_state.items()}

    @torch.no_grad()
    def on_step_end(self, trainer: Trainer) -> None:
        averages = list(self.weights.values())
        torch._foreach_lerp_(averages, list(self.model_state.values()), 1 - self.decay)

    def state_dict(self) -> dict[str, Any]:
        return self.weights

    def load_state_dict(self, state: dict[str, Any]) -> None:
        validate_state_keys(state, self.weights, type(self).__name__)
        for name, tensor in self.weights.items():
            tensor.copy_(state[name])


class CheckpointRetentionHook(Hook):
    """Saves `bundle` under `run_directory` at each validation; keeps the last and the best `k`."""

    state_keys = ("scores",)

    def __init__(self, bundle: ModelBundle, run_directory: Path, k: int) -> None:
        self.bundle = bundle
        self.run_directory = run_directory
        self.k = k
        self.scores: dict[int, float] = {}  # the BLEU of each retained checkpoint, by step

    def on_step_end(self, trainer: Trainer) -> None:
        metrics = trainer.last_metrics.extra_metrics
        if "valid" not in metrics:
            return
        directory = get_checkpoint_directory(self.run_directory, trainer.state.step)
        trainer.distributed.run_on_main_process(lambda: self.bundle.save(directory))
        self.scores[trainer.state.step] = metrics["valid"]["bleu"]
        last_steps = select_checkpoint_steps(self.scores, "last", self.k)
        best_steps = select_checkpoint_steps(self.scores, "best", self.k)
        self.scores = {step: self.scores[step] for step in sorted(last_steps + best_steps)}

    def on_save(self) -> None:
        """Delete the checkpoints that are not retained. Until now, resuming could need them."""
        if not self.scores:
            return
        root = self.run_directory / CHECKPOINTS_DIRECTORY
        write_json(root / SCORES_FILE, {"keep": self.k, "bleu": list(self.scores.items())})
        retained = {get_checkpoint_directory(self.run_directory, step) for step in self.scores}
        for directory in set(root.glob(STEP_DIRECTORY_GLOB)) - retained:
            remove_own_files(directory, [WEIGHTS_FILE, CONFIG_FILE, TOKENIZER_FILE])

    def average_checkpoints(self, selection: str) -> StateDict:
        """Return the mean weights of up to `k` checkpoints. `selection` is "last" or "best"."""
        steps = select_checkpoint_steps(self.scores, selection, self.k)
        directories = [get_checkpoint_directory(self.run_directory, step) for step in steps]
        return average_models(directories).model.state_dict()
