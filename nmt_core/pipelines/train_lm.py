"""Training a language model or word embeddings, from text to a model directory."""

import time
from pathlib import Path
from typing import Any

from nmt_core.data.arguments import MonolingualCorpus, TextSource, parse_path, parse_text
from nmt_core.data.vocabulary import fetch_penn_treebank
from nmt_core.devices import select_device
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.files import PathLike
from nmt_core.losses.cross_entropy import Objective
from nmt_core.pipelines.train import train as train_subword_model
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.presets import SUBWORD_LM_PRESETS
from nmt_core.settings.training import load_overrides
from nmt_core.settings.word_lm_presets import (
    LM_SETTINGS_GROUPS,
    get_word_settings_class,
    load_subword_lm_options,
    validate_lm_overrides,
)
from nmt_core.tasks.word_lm import WordLMTask
from nmt_core.training.lifecycle import UserHooks, run_training
from nmt_core.training.run import Run

UNDETERMINED_LANGUAGE = "und"  # BCP 47


def train_lm(
    train: TextSource | None = None,
    valid: TextSource | None = None,
    *,
    out: PathLike,
    data: str | None = None,
    preset: str = "lstm",
    init: PathLike | None = None,
    subwords: PathLike | None = None,
    lang: str | None = None,
    objective: Objective | None = None,
    hooks: UserHooks | None = None,
    config: PathLike | None = None,
    encoding: str | None = None,
    device: str | None = None,
    started: float | None = None,
    **settings: Any,
) -> Run:
    """Train a language model or word embeddings; return the run. The same call again resumes it.

    Args:
        train: The training text: one or several files, or an iterable of lines.
        valid: The validation text, likewise. By default some training lines are held out.
        out: The output directory, for the model, the log and the checkpoint.
        data: "ptb" for the Penn Treebank, instead of `train`.
        preset: A model family, sized to the text and the budget; or a paper's configuration.
        init: A model to fine-tune, whose vocabulary and architecture are kept.
        subwords: A model whose tokenizer a subword preset uses.
        lang: The language of the text. It selects a side of files of pairs.
        objective: Replaces the model's loss. `objective(model, batch)` returns a scalar tensor,
            summed over the batch's tokens. A word-level preset's batch is a `BPTTBatch`.
        hooks: A list or dict of `Hook` objects, which run after each update's validation.
        config: A TOML file of settings, which `settings` override.
        encoding: The encoding of text files that are not UTF-8.
        device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        started: The `time.monotonic` from which `minutes` count. By default, now.
        **settings: The options of `nmt lm train`, such as `epochs=2` or `width=256`.
    """
    started = time.monotonic() if started is None else started
    train, valid = _resolve_texts(train, valid, data, encoding)
    out = parse_path(out, "out")
    init = None if init is None else parse_path(init, "init")
    if preset in SUBWORD_LM_PRESETS:
        return train_subword_model(
            MonolingualCorpus(train),
            None if valid is None else MonolingualCorpus(valid),
            out=out,
            src_lang=lang or UNDETERMINED_LANGUAGE,
            tgt_lang=lang or UNDETERMINED_LANGUAGE,
            preset=preset,
            init=init,
            subwords=subwords,
            objective=objective,
            hooks=hooks,
            device=device,
            started=started,
            **load_subword_lm_options(preset, config, settings),
        )

    settings_class = get_word_settings_class(preset)
    if subwords is not None:
        raise UserError(f"--preset {preset} has no --subwords, because it is a word-level model")
    if init is not None:
        require_feature(settings_class, Feature.WORD_FINE_TUNING, f"--preset {preset}")
    if objective is not None or hooks:
        require_feature(settings_class, Feature.WORD_GRADIENT_TRAINING, f"--preset {preset}")
    overrides = load_overrides(config, settings, LM_SETTINGS_GROUPS)
    validate_lm_overrides(preset, overrides)
    torch_device = select_device(device)
    task = WordLMTask(train, valid, lang, preset, overrides, init, torch_device, started)
    return run_training(task, Run(Path(out)), torch_device, started, objective, hooks)


def _resolve_texts(
    train: TextSource | None, valid: TextSource | None, data: str | None, encoding: str | None
) -> tuple[TextSource, TextSource | None]:
    """Return the training and validation texts that the arguments of `train_lm` name."""
    if (train is None) == (data is None):
        received = "neither" if train is None else "both"
        raise UserError(f"expected either --train FILE or --data ptb, but received {received}")
    valid = None if valid is None else parse_text(valid, "valid", encoding)
    if train is not None:
        return parse_text(train, "train", encoding), valid
    if data != "ptb":
        raise make_unknown_name_error("text", str(data), ["ptb"])
    paths = fetch_penn_treebank()
    return paths["train"], paths["valid"] if valid is None else valid
