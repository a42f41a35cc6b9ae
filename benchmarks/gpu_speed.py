"""The timings of `gpu.py`: decoding latency, and training throughput beside two peers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu_checks import Row, generate_random_sentences, generate_translations
from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.tokenizer import DEL, PAD
from nmt_core.devices import describe_device
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.positions import SinusoidalPositionalEmbedding
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.registry import build_model, get_model_family
from nmt_core.search.mask_predict import MAX_LENGTH_OFFSET
from nmt_core.search.semi_autoregressive import EXTRA_STEPS
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.amp import MixedPrecision
from nmt_core.training.trainer import Trainer

BASE = TransformerSettings(
    width=512, feed_forward=2048, heads=8, encoder_layers=6, decoder_layers=6
)
SHAPES = {"base": BASE, "big": replace(BASE, width=1024, feed_forward=4096, heads=16)}
TINY_SHAPES = {"tiny": TransformerSettings(width=16, feed_forward=32)}
PEAK_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312}  # dense bf16
LATENCY_FAMILIES = ("transformer", "nat", "cmlm", "sat", "recoversat")
SENTENCE_LENGTH = 30

TrainStep = Callable[[], int]  # makes one update, and returns its number of target tokens


def measure_latency(
    family: str, shape: TransformerSettings, vocab_size: int, device: torch.device
) -> float:
    """Return the milliseconds to translate one sentence into `SENTENCE_LENGTH` tokens.

    The model is untrained, so it is made to take the steps that it would with equal segments.
    """
    settings = get_model_family(family).settings_class(**asdict(shape))
    model = build_model(settings, vocab_size).to(device).eval()
    model.head.restrict_vocabulary(torch.arange(vocab_size) > DEL)  # so it never ends
    source = torch.full((1, SENTENCE_LENGTH), 10, device=device)
    max_length = SENTENCE_LENGTH - (EXTRA_STEPS - 1) * getattr(model, "tokens_per_step", 0)
    if hasattr(model, "length_head"):
        model.length_head.bias.data[MAX_LENGTH_OFFSET] = 1e4  # predict the source's length
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        generate_translations(model, source, max_length, beam_size=1)
        durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations)


class TorchTransformer(nn.Module):
    """`nn.Transformer` with what it leaves to the user: embeddings and a tied output layer."""

    def __init__(self, shape: TransformerSettings, vocab_size: int) -> None:
        super().__init__()
        positions = SinusoidalPositionalEmbedding()
        self.embedding = TokenEmbedding(vocab_size, shape.width, shape.dropout, positions)
        self.transformer = nn.Transformer(
            d_model=shape.width,
            nhead=shape.heads,
            num_encoder_layers=shape.encoder_layers,
            num_decoder_layers=shape.decoder_layers,
            dim_feedforward=shape.feed_forward,
            dropout=shape.dropout,
            batch_first=True,
            norm_first=True,
        )

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the logits [B, T, V]."""
        length = decoder_input_ids.size(1)
        hidden = self.transformer(
            self.embedding(source),
            self.embedding(decoder_input_ids),
            tgt_mask=self.transformer.generate_square_subsequent_mask(length, source.device),
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return hidden @ self.embedding.embed_tokens.weight.T


def build_peer_step(
    peer: str,
    shape: TransformerSettings,
    vocab_size: int,
    batches: TranslationBatchIterator,
    device: torch.device,
) -> TrainStep:
    """Return an eager training step for the model of `peer`, in the same precision as ours."""
    if peer == "transformers":
        from benchmarks.peers.hf_model import build_pegasus_model

        model = build_pegasus_model(asdict(shape), vocab_size, shape.dropout).to(device).train()
    else:
        model = TorchTransformer(shape, vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    precision = MixedPrecision("auto", device)
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)

    def compute_logits(batch: TranslationBatch) -> Tensor:
        if peer == "transformers":
            source_mask = batch.source != PAD
            return model(batch.source, source_mask, batch.decoder_input_ids, use_cache=False).logits
        return model(batch.source, batch.decoder_input_ids)

    def train_step() -> int:
        batch = batches.next_update()[0].to(device)
        labels = torch.full_like(batch.decoder_input_ids.flatten(), PAD)
        labels = labels.scatter(0, batch.label_indices, batch.labels)
        with precision.autocast():
            loss = criterion(compute_logits(batch).flatten(0, 1), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return batch.tokens

    return train_step


def build_trainer_step(
    shape: TransformerSettings,
    vocab_size: int,
    batches: TranslationBatchIterator,
    device: torch.device,
    **training_options: Any,
) -> TrainStep:
    """Return the training step of our `Trainer`, with dropout wherever the peers have it."""
    shape = replace(shape, attention_dropout=shape.dropout, activation_dropout=shape.dropout)
    settings = TrainingSettings(steps=10**6, learning_rate=1e-4, **training_options)
    model = build_model(shape, vocab_size).to(device)
    trainer = Trainer(model, CrossEntropy(0.1), batches, settings)

    def train_step() -> int:
        trainer.train_step()
        return trainer.last_metrics.tokens

    return train_step


def measure_throughput(train_step: TrainStep, step_count: int, device: torch.device) -> float:
    """Return the target tokens per second of `step_count` steps, after as many for warm-up."""
    for _ in range(2):
        start_time = time.monotonic()
        token_count = sum(train_step() for _ in range(step_count))
        if device.type != "cpu":
            torch.accelerator.synchronize()
    return token_count / (time.monotonic() - start_time)


def count_flops_per_token(shape: TransformerSettings, vocab_size: int) -> int:
    """Return six FLOPs for each weight that a token passes, with sources as long as targets."""
    feed_forward = 2 * shape.width * shape.feed_forward
    encoder = shape.encoder_layers * (4 * shape.width**2 + feed_forward)
    decoder = shape.decoder_layers * (8 * shape.width**2 + feed_forward)
    return 6 * (encoder + decoder + shape.width * vocab_size)


def list_systems(use_compile: bool) -> dict[str, Callable[..., TrainStep]]:
    """Return the function that builds the training step of each system to be timed."""
    systems: dict[str, Callable[..., TrainStep]] = {
        "nmt_core": partial(build_trainer_step, optimiser="adamw"),
        "nmt_core, Muon": build_trainer_step,
        "nn.Transformer": partial(build_peer_step, "nn.Transformer"),
    }
    if find_spec("transformers"):
        systems["transformers"] = partial(build_peer_step, "transformers")
    if use_compile:
        systems["nmt_core, compiled"] = partial(build_trainer_step, optimiser="adamw", compile=True)
    return systems


def run_speed_benchmarks(device: torch.device, tiny: bool, use_compile: bool) -> Iterator[Row]:
    """Yield the latency of each family, then the throughput of each system at each shape."""
    shapes = TINY_SHAPES if tiny else SHAPES
    vocab_size = 100 if tiny else 32_768
    step_count = 2 if tiny else 20
    batch_tokens = 256 if tiny else 4096
    if not tiny and device.type == "cuda" and torch.cuda.mem_get_info()[1] > 60e9:
        batch_tokens = 24_576

    shape_name, shape = next(iter(shapes.items()))
    for family in LATENCY_FAMILIES:
        milliseconds = measure_latency(family, shape, vocab_size, device)
        yield {"shape": shape_name, "decoding": family, "milliseconds": milliseconds}

    device_name = describe_device(device)
    peak_tflops = next((peak for name, peak in PEAK_TFLOPS.items() if name in device_name), None)
    sentences = generate_random_sentences(vocab_size, 48, count=max(2000, batch_tokens))
    for shape_name, shape in shapes.items():
        for system, build_step in list_systems(use_compile and shape_name != "base").items():
            batches = TranslationBatchIterator(sentences, sentences, batch_tokens, batch_tokens, 1)
            train_step = build_step(shape, vocab_size, batches, device)
            speed = measure_throughput(train_step, step_count, device)
            del train_step  # frees the model before the next one is built
            tflops = speed * count_flops_per_token(shape, vocab_size) / 1e12
            mfu = tflops / peak_tflops if peak_tflops else None
            yield {"shape": shape_name, "system": system, "speed": speed, "share_of_peak": mfu}
