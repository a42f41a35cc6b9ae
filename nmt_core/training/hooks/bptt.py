"""The objective and the hooks of a word-level language model trained by truncated BPTT."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nmt_core.data.bptt import BPTTBatch, BPTTIterator
from nmt_core.data.checkpointable import validate_state_keys
from nmt_core.layers.chunked_loss import compute_chunked_loss
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.losses.divergences import Prediction, label_smoothed_nll_loss, logit_mse_loss
from nmt_core.models.word_model import LayerStates, LMOutput, WordLanguageModel
from nmt_core.settings.word_lm import RegularizerSettings
from nmt_core.training.trainer import Hook, Trainer

GRAD_SAMPLE_INTERVAL_STEPS = 8
GRAD_AVERAGE_SAMPLES = 50  # the time constant of the running mean


def compute_activation_penalty(output: LMOutput, ar: float, tar: float) -> Tensor:
    """Return activation regularization, AR and TAR (Merity et al. 2018, section 4.6).

    `ar` weights the mean square of the last layer's `output` after dropout. `tar` weights the mean
    square of its difference between time steps, before dropout.
    """
    differences = output.raw_output.diff(dim=1)
    temporal_penalty = differences.square().sum() / max(1, differences.numel())
    return ar * output.layers[-1].square().mean() + tar * temporal_penalty


class BPTTLoss(Hook):
    """An objective that carries each layer's hidden state from one batch into the next.

    It must also be given to the `Trainer` as a hook, so that checkpoints hold that state.
    """

    state_keys = ("states", "world_size")

    def __init__(self, criterion: CrossEntropy, settings: RegularizerSettings) -> None:
        self.criterion = criterion
        self.settings = settings
        self.states: LayerStates = None
        self.world_size = 1  # when `states` were computed

    def __call__(self, model: WordLanguageModel, batch: BPTTBatch) -> Tensor:
        """Return the loss of `model` with its regularizers, summed over the tokens of `batch`."""
        settings = self.settings
        initial_states = None if batch.starts_epoch else self.states
        output = model(batch.inputs, initial_states)
        self.states = output.states
        if settings.fraternal:
            second_output = model(batch.inputs, initial_states)
            loss = self.compute_fraternal_loss(model, batch, output, second_output)
        else:
            loss = self.compute_nll(model, batch, output)
        if model.backward_lm:  # it starts from a zero state, since the next batch is still unseen
            reversed_batch = BPTTBatch(batch.text.flip(1))
            backward_output = model(reversed_batch.inputs, None, True)
            loss = (loss + self.compute_nll(model, reversed_batch, backward_output)) / 2
        if settings.ar or settings.tar:
            penalty = compute_activation_penalty(output, settings.ar, settings.tar)
            loss = loss + batch.tokens * penalty
        return loss

    def compute_nll(self, model: WordLanguageModel, batch: BPTTBatch, output: LMOutput) -> Tensor:
        """Return the summed negative log-likelihood of the labels of `batch`, given `output`."""
        if model.gate:
            return -model.log_probs(batch.inputs, output.hidden, batch.labels).sum()
        candidates = self.criterion.select_candidates(model, batch)
        return model.head.compute_candidate_loss(
            candidates, output.hidden.flatten(0, 1), label_smoothing=0.0
        )

    def compute_fraternal_loss(
        self, model: WordLanguageModel, batch: BPTTBatch, first: LMOutput, second: LMOutput
    ) -> Tensor:
        """Return fraternal dropout's loss for two passes over `batch` (Żołna et al. 2018).

        It is their mean negative log-likelihood, plus κ times the squared distance of their logits.
        """
        candidates = self.criterion.select_candidates(model, batch)

        def compute_chunk_loss(
            rows: slice, weight: Tensor, first_hidden: Tensor, second_hidden: Tensor, bias: Tensor
        ) -> Tensor:
            p = Prediction.from_logits(linear(first_hidden[rows], weight, bias))
            q = Prediction.from_logits(linear(second_hidden[rows], weight, bias))
            labels = candidates.labels[rows]
            nll = label_smoothed_nll_loss(p, labels, 0) + label_smoothed_nll_loss(q, labels, 0)
            return nll / 2 + self.settings.fraternal * logit_mse_loss(p, q)

        weight, bias = candidates.select_parameters(model.head)
        hidden_states = first.hidden.flatten(0, 1), second.hidden.flatten(0, 1)
        return compute_chunked_loss(compute_chunk_loss, weight, *hidden_states, bias)

    def on_train_begin(self, trainer: Trainer) -> None:
        """Reset the states unless they cover every stream: a checkpoint holds only rank 0's."""
        if self.states and self.world_size == 1 and trainer.distributed.world_size == 1:
            self.states = [state.to(trainer.device) for state in self.states]
        else:
            self.states = None
        self.world_size = trainer.distributed.world_size


class EpochLRDecayHook(Hook):
    """Decays the learning rate by epoch, and scales it by the BPTT length if that varies."""

    def __init__(self, batches: BPTTIterator) -> None:
        self.batches = batches

    def rate(self, trainer: Trainer, rate: float) -> float:
        settings = self.batches.settings
        if settings.variable_window:
            rate *= self.batches.bptt_length / settings.window
        decay_count = max(0, self.batches.epoch + 1 - settings.decay_after)
        return rate * settings.decay_by**-decay_count


class GradMeanSquareHook(Hook):
    """Keeps a running mean of each parameter's squared gradient, for dynamic evaluation."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.grad_mean_squares = {name: torch.zeros_like(p) for name, p in self.parameters.items()}

    def on_step_end(self, trainer: Trainer) -> None:
        sample_index, remainder = divmod(trainer.state.step - 1, GRAD_SAMPLE_INTERVAL_STEPS)
        if remainder != 0:
            return
        sample_weight = 1 / min(sample_index + 1, GRAD_AVERAGE_SAMPLES)
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.grad_mean_squares[name].lerp_(parameter.grad.square(), sample_weight)

    def state_dict(self) -> dict[str, Any]:
        return self.grad_mean_squares

    def load_state_dict(self, state: dict[str, Any]) -> None:
        validate_state_keys(state, self.grad_mean_squares, type(self).__name__)
        for name, mean_square in self.grad_mean_squares.items():
            mean_square.copy_(state[name])
