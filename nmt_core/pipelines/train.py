"""Training a translation model or a subword language model, from text to a model directory."""

import time
from pathlib import Path
from typing import Any

from nmt_core.data.arguments import MonolingualCorpus, PairSource, TextSource, parse_path
from nmt_core.devices import select_device
from nmt_core.files import PathLike
from nmt_core.losses.cross_entropy import Objective
from nmt_core.models.averaging import ModelPaths
from nmt_core.settings.features import Feature
from nmt_core.settings.models import MaskedLMSettings, TransformerLMSettings
from nmt_core.settings.training import load_overrides
from nmt_core.tasks.forgetting import load_general_domain_pairs
from nmt_core.tasks.pretrained_models import PretrainedModels
from nmt_core.tasks.subword import CorpusArguments
from nmt_core.tasks.subword_lm import SubwordLMTask
from nmt_core.tasks.translation import TranslationTask
from nmt_core.training.lifecycle import Task, UserHooks, run_training
from nmt_core.training.run import Run


def train(
    train: PairSource | None = None,
    valid: PairSource | None = None,
    *,
    out: PathLike,
    data: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    preset: str | None = None,
    synthetic: PairSource | None = None,
    subwords: PathLike | None = None,
    init: PathLike | None = None,
    general: PairSource | None = None,
    teacher: ModelPaths | None = None,
    source_lm: PathLike | None = None,
    target_lm: PathLike | None = None,
    objective: Objective | None = None,
    hooks: UserHooks | None = None,
    config: PathLike | None = None,
    encoding: str | None = None,
    device: str | None = None,
    started: float | None = None,
    log_first_pair: bool = True,
    **settings: Any,
) -> Run:
    """Train a translation model, and return its run. The same call again resumes it.

    Each model argument is a directory, a `Run` or a `Translator`. Under torchrun, every rank
    makes this call.

    Args:
        train: The training pairs: files of pairs, aligned files two by two, or any iterable of
            pairs or dicts.
        valid: The validation pairs, likewise. By default some training pairs are held out.
        out: The output directory, for the model, the log and the checkpoint.
        data: The name of a built-in corpus, instead of `train`.
        src_lang: The source language, if the files do not name it.
        tgt_lang: The target language, likewise.
        preset: A model family, sized to the corpus and the budget; or a paper's configuration.
        synthetic: Back-translated pairs to add to `train`.
        subwords: A model whose tokenizer to use.
        init: A model to fine-tune.
        general: Pairs on which to measure how much `init` forgets.
        teacher: One or several models to distil.
        source_lm: A pre-trained language model of the source language.
        target_lm: A pre-trained language model of the target language.
        objective: Replaces the model's loss. `objective(model, batch)` returns a scalar tensor,
            summed over the batch's tokens.
        hooks: A list or dict of `Hook` objects, which run after each update's validation.
        config: A TOML file of settings, which `settings` override.
        encoding: The encoding of text files that are not UTF-8.
        device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        started: The `time.monotonic` from which `minutes` count. By default, now.
        log_first_pair: Whether to log the first training pair as it was read.
        **settings: The options of `nmt train`, such as `minutes=4` or `width=256`.
    """
    started = time.monotonic() if started is None else started
    overrides, torch_device = load_overrides(config, settings), select_device(device)
    run = Run(Path(parse_path(out, "out")))
    pretrained = PretrainedModels.load(init, teacher, subwords, source_lm, target_lm)
    general_pairs = load_general_domain_pairs(general, init, encoding)
    arguments = CorpusArguments(train, valid, synthetic, data, src_lang, tgt_lang, encoding)
    task: Task
    if Feature.TRANSLATION in pretrained.get_settings_class(preset).features:
        task = TranslationTask(
            arguments, preset, overrides, pretrained, torch_device, log_first_pair, general_pairs
        )
    else:
        task = SubwordLMTask(arguments, preset, overrides, pretrained, torch_device, log_first_pair)
    return run_training(task, run, torch_device, started, objective, hooks)


def train_language_model(
    text: TextSource,
    valid: TextSource | None = None,
    *,
    lang: str,
    masked: bool = False,
    **options: Any,
) -> Run:
    """Train a Transformer language model over subwords, and return its run.

    Args:
        text: The training text: a file, or an iterable of lines.
        valid: The validation text, likewise. By default some training lines are held out.
        lang: The language of the text.
        masked: Whether to train a masked language model instead of a causal one.
        **options: The other arguments of `train`, among them `out`.
    """
    preset = MaskedLMSettings.family if masked else TransformerLMSettings.family
    valid_corpus = None if valid is None else MonolingualCorpus(valid)
    return train(
        MonolingualCorpus(text),
        valid_corpus,
        src_lang=lang,
        tgt_lang=lang,
        preset=preset,
        **options,
    )
