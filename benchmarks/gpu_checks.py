"""The correctness checks of `gpu.py`: a device must learn, and agree with the CPU."""

import copy
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.bptt import BPTTIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import DEL, EOS
from nmt_core.inference.lm_evaluation import compute_log_probs
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.registry import FAMILIES, get_model_family
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.features import Feature
from nmt_core.settings.search import SearchSettings
from nmt_core.settings.training import RunSettings
from nmt_core.settings.word_lm import EvaluationSettings
from nmt_core.settings.word_lm_presets import (
    LM_AUTOSIZED_PRESETS,
    WordLMRunSettings,
    resolve_lm_settings,
)
from nmt_core.tasks.components import ModelLoss, build_training_components
from nmt_core.tasks.word_lm import build_word_lm_components
from nmt_core.training.hooks.averaging import EMAHook
from nmt_core.training.trainer import Trainer

Row = dict[str, Any]
CPU = torch.device("cpu")
VOCAB_SIZE = 20
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "transformer": [
        {"positions": "sinusoidal"},
        {"positions": "rotary", "activation": "swiglu"},
        {"positions": "relative", "norm": "rms"},
    ],
    "recoversat": [{"segments": 2, "random_cuts": 0.0}],
    "luong": [{"cell": "lstm"}, {"components": 2, "lower_components": 1}],
    "apt": [{"fused": 1}],
    "deeplau": [{"cell": "lau"}],
}


def generate_random_sentences(vocab_size: int, max_length: int, count: int) -> IndexedDataset:
    """Return `count` sentences of random tokens, each of `max_length` at most with its EOS."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(max_length // 4, max_length, size=count)
    return IndexedDataset.from_lists(
        [[*rng.integers(DEL + 1, vocab_size, length), EOS] for length in lengths]
    )


def generate_translations(
    model: Any, source: Tensor, max_length: int, beam_size: int
) -> list[list[int]]:
    """Return the ids of the best translation of each row of `source` [B, S]."""
    special_ids = [*range(EOS), *range(EOS + 1, DEL + 1)]
    processor = LogitsProcessor(len(model.head.bias), special_ids, [])
    settings = SearchSettings(beam=beam_size)
    hypothesis_lists = model.generate(source, [max_length] * len(source), processor, settings)
    return [hypotheses[0].tokens for hypotheses in hypothesis_lists]


def compute_flat_gradient(loss: Tensor, model: nn.Module) -> Tensor:
    """Return the gradient of `loss` for all trainable parameters, as one vector on the CPU."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).cpu()


def build_trainer(family: str, overrides: dict[str, Any], device: torch.device) -> Trainer:
    """Return a trainer for a tiny model of `family` on the copy task."""
    options = {"width": 32, "steps": 100, "warmup": 0, "batch_tokens": 256} | overrides
    settings = RunSettings.from_flat(options, get_model_family(family).settings_class)
    sentences = generate_random_sentences(VOCAB_SIZE, max_length=5, count=2000)
    model, criterion, batches = build_training_components(
        settings, sentences, sentences, VOCAB_SIZE, device
    )
    return Trainer(model, ModelLoss(criterion), batches, settings.training)


def check_translation_model(family: str, variant: dict[str, Any], device: torch.device) -> Row:
    """Train on the device, then compare its fp32 gradients and translations with the CPU's."""
    shape = {"encoder_layers": 2, "decoder_layers": 1, "dropout": 0.0}
    recipe = {"warmup": 10, "learning_rate": 0.015, "label_smoothing": 0.0}
    trainer = build_trainer(family, shape | recipe | variant, device)
    trainer.train()
    (batch,) = trainer.batches.next_update()

    def compute_outputs(model: Any, device: torch.device) -> tuple[Tensor, list[list[int]]]:
        device_batch = batch.to(device)
        loss = CrossEntropy(0.1)(model.train(), device_batch)  # cuDNN has no RNN gradients in eval
        gradient = compute_flat_gradient(loss, model)
        return gradient, generate_translations(model.eval(), device_batch.source, 20, beam_size=3)

    gradient, translations = compute_outputs(trainer.model, device)
    cpu_gradient, cpu_translations = compute_outputs(copy.deepcopy(trainer.model).cpu(), CPU)
    relative_error = float((gradient - cpu_gradient).norm() / cpu_gradient.norm())
    loss = float(trainer.last_metrics.loss)
    passed = relative_error < 1e-3 and translations == cpu_translations and loss < 0.5
    return {"gradient_gap": relative_error, "final_loss": loss, "passed": passed}


def check_word_lm(preset: str, device: torch.device) -> Row:
    """Check that a word LM learns a cycle, and that dynamic evaluation agrees with the CPU."""
    token_ids = np.arange(2000) % 10
    token_counts = torch.ones(10, device=device)
    overrides = {"width": 16, "steps": 60, "columns": 8, "window": 10, "learning_rate": 0.03}
    values = resolve_lm_settings(preset, len(token_ids), 1e11, overrides)
    settings = WordLMRunSettings.from_values(preset, values)
    model, objective, hooks = build_word_lm_components(preset, settings, token_counts)
    batches = BPTTIterator(token_ids, settings.bptt, 1)
    trainer = Trainer(model, objective, batches, settings.training, hooks)
    trainer.train()

    mean_squares = {name: torch.ones_like(value) for name, value in model.named_parameters()}
    evaluation = EvaluationSettings(cache=9, dynamic=True)
    text = torch.from_numpy(token_ids[None, :60] // 2)

    def score_text(device: torch.device) -> Tensor:
        replica = copy.deepcopy(model).eval().to(device)
        return compute_log_probs(replica, mean_squares, text.to(device), evaluation).cpu()

    max_error = float((score_text(device) - score_text(CPU)).abs().max())
    loss = float(trainer.last_metrics.loss)
    return {"gap": max_error, "final_loss": loss, "passed": max_error < 1e-2 and loss < 1}


def check_ema(device: torch.device) -> Row:
    """Compare EMA with its formula under DropConnect, where cuDNN moves weights in every call."""
    trainer = build_trainer("luong", {"weight_dropout": 0.3}, device)
    ema = EMAHook(trainer.model, decay=0.5)
    expected = copy.deepcopy(trainer.model.state_dict())
    for _ in range(5):
        trainer.train_step()
        ema.on_step_end(trainer)
        for name, weight in trainer.model.state_dict().items():
            expected[name] = (expected[name] + weight) / 2
    max_error = max(float((ema.weights[name] - expected[name]).abs().max()) for name in expected)
    return {"gap": max_error, "passed": max_error < 1e-5}


def check_overflow(optimizer: str, device: torch.device) -> Row:
    """Check that an fp16 overflow leaves the weights unchanged, and that the next step does not."""
    overrides = {"optimiser": optimizer, "precision": "fp16", "weight_decay": 0.1}
    trainer = build_trainer("transformer", overrides, device)
    changed = []
    for loss_scale in (1.0, 2.0**40, 1.0):
        before = nn.utils.parameters_to_vector(trainer.parameters).detach()
        trainer.precision.loss_scale.fill_(loss_scale)
        trainer.train_step()
        changed.append(not before.equal(nn.utils.parameters_to_vector(trainer.parameters)))
    return {"changed": changed, "passed": changed == [True, False, True]}


def run_check(function: Callable[..., Row], *arguments: Any) -> Row:
    """Return `function(*arguments)`, or a failed row if it raises, so that later checks run."""
    try:
        return function(*arguments)
    except Exception as error:
        traceback.print_exc()
        return {"error": repr(error), "passed": False}


def run_checks(device: torch.device) -> Iterator[Row]:
    """Yield the row of each check on `device`."""
    for name, family in FAMILIES.items():
        if Feature.TRANSLATION not in family.settings_class.features:
            continue
        for variant in VARIANTS.get(name, [{}]):
            row = run_check(check_translation_model, name, variant, device)
            yield {"family": name, **variant} | row
    for preset in LM_AUTOSIZED_PRESETS:
        yield {"family": preset} | run_check(check_word_lm, preset, device)
    yield {"check": "ema"} | run_check(check_ema, device)
    for optimizer in ("sgd", "adamw", "muon"):
        yield {"check": f"overflow, {optimizer}"} | run_check(check_overflow, optimizer, device)
