"""Running the same `TrainingJob` in each toolkit."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import harmonic_mean

from benchmarks.environments import run_python
from benchmarks.workload import TrainingJob, create_scratch_directory, prepare_tokenized_corpus
from nmt_core.data.text_io import read_lines
from nmt_core.settings.base import to_cli_flag

REPORT_EVERY = 5  # updates; speeds leave out the first report, which includes warming up


@dataclass(frozen=True)
class TrainingResult:
    """The measurements of one training job."""

    tokens_per_second: float  # target tokens with EOS and without padding
    seconds: float  # of training alone
    megabytes: float
    translations: list[str]  # of the validation set, greedy, if requested


def _read_detokenized_lines(path: Path) -> list[str]:
    return [line.replace(" ", "").replace("▁", " ").strip() for line in read_lines(path)]


def _parse_mean_speed(pattern: str, output: str) -> float:
    return harmonic_mean([float(speed) for speed in re.findall(pattern, output)[1:]])


def train_nmt_core(
    job: TrainingJob, threads: int, translate: bool, optimizer: str = "adamw"
) -> TrainingResult:
    """Run `job` with `nmt train`. It logs every 20 updates, so `job.steps` must be at least 40."""
    assert not translate, "nmt_core's time to quality is measured by run_default_training"
    out = create_scratch_directory("nmt_core")
    valid = create_scratch_directory("valid") / "valid.tsv"
    valid.write_text("Ein Hund läuft.\tA dog is running.\n", encoding="utf-8")
    options = asdict(job) | {"attention_dropout": job.dropout, "activation_dropout": job.dropout}
    options |= {"softmax_sample": 0, "positions": "sinusoidal"}  # as the peers have them
    if options.pop("recurrent"):
        unused = "feed_forward", "attention_dropout", "activation_dropout", "positions"
        options = {name: value for name, value in options.items() if name not in unused} | {
            "preset": "luong"
        }
    options |= {"optimiser": optimizer, "valid_every": job.steps, "valid": valid, "out": out}
    flags = [f"{to_cli_flag(name)}={value}" for name, value in options.items()]
    process = run_python(
        "nmt_core", "-m", "nmt_core", "train", "--data=multi30k", *flags, threads=threads
    )
    first, *_, last = map(json.loads, read_lines(out / "log.jsonl"))
    seconds = last["seconds"] - first["seconds"]
    return TrainingResult(
        (last["tokens"] - first["tokens"]) / seconds, seconds, process.megabytes, []
    )


def train_eole(job: TrainingJob, threads: int, translate: bool) -> TrainingResult:
    """Run `job` with Eole. With `translate`, also decode the validation set."""
    data = prepare_tokenized_corpus(job)
    out = create_scratch_directory("eole")
    config = {
        "seed": 1,
        "src_vocab": f"{data}/vocab.counts",
        "share_vocab": True,
        "vocab_size_multiple": 1,
        "report_every": REPORT_EVERY,
        "data": {"train": {"path_src": f"{data}/train.de", "path_tgt": f"{data}/train.en"}},
        "training": {
            "model_path": f"{out}/model",
            "compute_dtype": "fp32",
            "self_attn_backend": "pytorch",
            "num_workers": 0,
            "log_attention_entropy": False,  # on by default, and it costs time
            "bucket_size": 29_000,
            "batch_type": "tokens",
            "batch_size": job.batch_tokens,
            "normalization": "tokens",
            "train_steps": job.steps,
            "save_checkpoint_steps": job.steps,
            "optim": "adamw",
            "adam_beta2": 0.98,
            "learning_rate": job.learning_rate,
            "decay_method": "cosine",
            "warmup_steps": job.warmup,
            "max_grad_norm": 1,
            "label_smoothing": 0.1,
            "param_init_method": "xavier_uniform",
            "dropout": [job.dropout],
            "attention_dropout": [job.dropout],
        },
        "model": {
            "architecture": "transformer",
            "hidden_size": job.width,
            "transformer_ff": job.feed_forward,
            "heads": 4,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {
                "word_vec_size": job.width,
                "position_encoding_type": "SinusoidalInterleaved",
            },
            "encoder": {"layers": job.encoder_layers},
            "decoder": {"layers": job.decoder_layers},
        },
    }
    (out / "config.yaml").write_text(json.dumps(config))
    command = "-m", "eole.bin.main"
    process = run_python("eole", *command, "train", "-config", out / "config.yaml", threads=threads)
    if translate:
        files = "-model_path", out / "model", "-src", data / "valid.de", "-output", out / "valid"
        options = "-beam_size", 1, "-compute_dtype", "fp32", "-self_attn_backend", "pytorch"
        run_python("eole", *command, "predict", *files, *options)
    seconds = float(re.findall(r"(\d+) sec;", process.output)[-1])
    speed = _parse_mean_speed(r"/ *(\d+) tok/s", process.output)
    return TrainingResult(
        speed,
        seconds,
        process.megabytes,
        _read_detokenized_lines(out / "valid") if translate else [],
    )


def train_joeynmt(job: TrainingJob, threads: int, translate: bool) -> TrainingResult:
    """Run `job` with JoeyNMT. With `translate`, also decode the validation set."""
    data = prepare_tokenized_corpus(job)
    out = create_scratch_directory("joeynmt")
    sides = {
        side: {"lang": language, "level": "word", "voc_file": f"{data}/vocab.txt"}
        for side, language in (("src", "de"), ("trg", "en"))
    }
    stack_config = {
        "type": "transformer",
        "hidden_size": job.width,
        "ff_size": job.feed_forward,
        "num_heads": 4,
        "dropout": job.dropout,
        "layer_norm": "pre",
        "embeddings": {"embedding_dim": job.width, "scale": True, "dropout": 0.0},
    }
    encoder = decoder = stack_config
    if job.recurrent:
        stack_config = stack_config | {"type": "recurrent", "rnn_type": "lstm"}
        encoder = stack_config | {"hidden_size": job.width // 2, "bidirectional": True}
        decoder = stack_config | {
            "attention": "luong",
            "input_feeding": True,
            "init_hidden": "bridge",
        }
    config = {
        "name": "benchmark",
        "model_dir": f"{out}/model",
        "use_cuda": False,
        "data": {"train": f"{data}/train", "dev": f"{data}/valid", **sides},
        "testing": {"beam_size": 1, "max_output_length": 80, "eval_metrics": ["bleu"]},
        "training": {
            "overwrite": True,
            "batch_type": "token",
            "batch_size": job.batch_tokens,
            "normalization": "tokens",
            "epochs": 1000,
            "updates": job.steps,
            "logging_freq": REPORT_EVERY,
            "validation_freq": REPORT_EVERY * 10**6,
            "optimizer": "adamw",
            "adam_betas": [0.9, 0.98],
            "learning_rate": job.learning_rate,
            "learning_rate_min": 0.0,
            # Its schedule that falls further, warmupexponentialdecay, fails to start in 2.3.0.
            "scheduling": "warmupinversesquareroot",
            "learning_rate_peak": job.learning_rate,
            "learning_rate_warmup": job.warmup,
            "clip_grad_norm": 1.0,
            "label_smoothing": 0.1,
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "xavier_uniform",
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": encoder | {"num_layers": job.encoder_layers},
            "decoder": decoder | {"num_layers": job.decoder_layers},
        },
    }
    path = out / "config.yaml"
    path.write_text(json.dumps(config))
    process = run_python("joeynmt", "-m", "joeynmt", "train", path, "--skip-test", threads=threads)
    if translate:
        checkpoint = out / "model" / "latest.ckpt"
        path.write_text(
            json.dumps(config | {"testing": {**config["testing"], "load_model": str(checkpoint)}})
        )
        run_python("joeynmt", "-m", "joeynmt", "test", path, "--output-path", out / "valid")
    timestamps = re.findall(
        r"^\S+ (\d+):(\d+):(\d+),.*(?:EPOCH 1$|Tokens per Sec)", process.output, re.M
    )
    first, *_, last = (
        3600 * int(hour) + 60 * int(minute) + int(second) for hour, minute, second in timestamps
    )
    speed = _parse_mean_speed(r"Tokens per Sec: +(\d+)", process.output)
    translations = _read_detokenized_lines(out / "valid.dev") if translate else []
    return TrainingResult(speed, (last - first) % 86400, process.megabytes, translations)


def train_transformers(job: TrainingJob, threads: int, translate: bool) -> TrainingResult:
    """Run `job` with transformers. With `translate`, also decode the validation set."""
    out = create_scratch_directory("transformers") / "valid"
    arguments = (
        json.dumps(asdict(job)),
        prepare_tokenized_corpus(job),
        *([out] if translate else []),
    )
    process = run_python(
        "transformers", "-m", "benchmarks.peers.hf_train", *arguments, threads=threads
    )
    speed, seconds = map(float, process.output.split()[-2:])
    return TrainingResult(
        speed, seconds, process.megabytes, _read_detokenized_lines(out) if translate else []
    )


PEERS: dict[str, Callable[[TrainingJob, int, bool], TrainingResult]] = {
    "Eole": train_eole,
    "transformers": train_transformers,
    "JoeyNMT": train_joeynmt,
}
