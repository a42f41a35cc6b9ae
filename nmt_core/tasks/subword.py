"""The steps that training a translation model and training a subword language model share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nmt_core.data.arguments import PairSource
from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.documents import DocumentContext
from nmt_core.data.preprocessing import PreprocessedCorpus, preprocess_corpus
from nmt_core.devices import describe_device, estimate_flops_per_second
from nmt_core.distributed import DistributedContext
from nmt_core.log import log
from nmt_core.losses.cross_entropy import Objective
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.settings.base import get_field_names
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.presets import SizingInputs
from nmt_core.settings.training import DataSettings, RunSettings
from nmt_core.tasks.components import ModelLoss, build_training_components
from nmt_core.tasks.inputs import enable_documents, load_synthetic_corpus, resolve_corpora
from nmt_core.tasks.pretrained_models import PretrainedModels
from nmt_core.tasks.techniques import Techniques
from nmt_core.training.hooks.batch_progress import BatchProgressHook
from nmt_core.training.hooks.stages import StagesHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.lifecycle import RunTrainer, TrainingComponents
from nmt_core.training.run import ADJUSTABLE_FIELDS, Run
from nmt_core.training.usage import measure_usage


class CorpusArguments(NamedTuple):
    """The arguments of `nmt_core.train` that name the data, as the user gave them."""

    train: PairSource | None
    valid: PairSource | None
    synthetic: PairSource | None
    data: str | None
    src_lang: str | None
    tgt_lang: str | None
    encoding: str | None


class Validator(NamedTuple):
    """How a task validates its model."""

    evaluate: Callable[[], dict[str, float]]
    metric_name: str  # the score that selects the best model; higher is better
    final_validation_count: int  # a budget in minutes reserves time for this many at the end
    metadata: dict[str, Any]  # recorded with the result


@dataclass
class SubwordTask:
    """A `Task` over a corpus of subwords. A subclass says how its model is validated."""

    arguments: CorpusArguments
    preset: str | None
    overrides: dict[str, Any]  # the settings that the user gave
    pretrained: PretrainedModels
    device: torch.device
    log_first_pair: bool = True

    def build_validator(
        self, bundle: ModelBundle, data: PreprocessedCorpus, settings: RunSettings
    ) -> Validator:
        """Return the validator of the model in `bundle`, on `data.valid`."""
        raise NotImplementedError

    def finalize_model(
        self,
        bundle: ModelBundle,
        validation: ValidationHook,
        techniques: Techniques,
        settings: RunSettings,
        steps: int,
    ) -> dict[str, Any]:
        """Return the scores of the final model in `bundle`, after training for `steps` updates."""
        return validation.best

    def build_request(self) -> dict[str, Any]:
        """Read the corpus once and resolve the settings, so that any error shows before a write."""
        arguments, pretrained = self.arguments, self.pretrained
        self.corpus, self.valid_corpus = resolve_corpora(
            arguments.train,
            arguments.valid,
            arguments.data,
            arguments.src_lang,
            arguments.tgt_lang,
            self.overrides.get("max_length", DataSettings.max_length),
            pretrained.resolve_languages,
            arguments.encoding,
        )
        settings_class = pretrained.get_settings_class(self.preset)
        if arguments.synthetic is not None:
            require_feature(settings_class, Feature.SYNTHETIC_DATA)
        if settings_class.is_document_level:
            self.corpus, self.valid_corpus = enable_documents(self.corpus, self.valid_corpus)

        self.stats = self.corpus.compute_stats()
        self.synthetic = load_synthetic_corpus(
            arguments.synthetic,
            self.corpus,
            self.overrides,
            bool(pretrained.teachers),
            arguments.encoding,
        )
        synthetic_stats = self.synthetic[1] if self.synthetic else None
        sizing_inputs = SizingInputs(
            self.stats.tokens + (synthetic_stats.tokens if synthetic_stats else 0),
            self.stats.unique_character_count,
            DistributedContext.get_current().world_size * estimate_flops_per_second(self.device),
            self.device.type != "cpu",
        )
        self.planned_settings = pretrained.resolve_settings(
            self.preset, sizing_inputs, self.overrides
        )
        return {
            "preset": self.preset or settings_class.family,
            "src_lang": self.corpus.src_lang,
            "tgt_lang": self.corpus.tgt_lang,
            **self.overrides,
            **pretrained.hashes,
            "train_sha256": self.stats.sha256,
            "valid_sha256": self.valid_corpus.compute_stats().sha256 if self.valid_corpus else None,
            "synthetic_sha256": synthetic_stats.sha256 if synthetic_stats else None,
        }

    def log_inputs(self) -> None:
        """Log the first training pair, so that the user can see whether it was read correctly."""
        if self.log_first_pair:
            log.info(self.corpus.describe_first_pair())

    def prepare_data(self, run: Run) -> dict[str, Any]:
        """Train the tokenizer and encode the corpus into `run`; return the flat settings."""
        settings: Any = self.planned_settings
        preprocess_corpus(
            self.corpus,
            self.stats,
            list(self.valid_corpus) if self.valid_corpus else None,
            settings.data,
            run.state_directory,
            self.pretrained.select_tokenizer(self.overrides),
            self.synthetic,
            DocumentContext(settings.model) if settings.model.is_document_level else None,
        )
        if settings.data.epochs:  # until now, the number of updates was an estimate
            steps = _count_steps(settings, run.state_directory)
            settings = replace(
                settings,
                training=replace(settings.training, steps=steps),
                data=replace(settings.data, epochs=None),  # a run has one budget
            )
        return settings.to_flat_dict()

    def load_settings(self, record: Mapping[str, Any]) -> RunSettings:
        """Return the settings in `record`, with the overrides that a resumed run may change."""
        adjusted = {k: value for k, value in self.overrides.items() if k in ADJUSTABLE_FIELDS}
        settings_class = self.pretrained.get_settings_class(self.preset)
        return RunSettings.from_flat(record["settings"] | adjusted, settings_class)

    def train(self, run: Run, record: Mapping[str, Any], run_trainer: RunTrainer) -> dict[str, Any]:
        """Train on the preprocessed data in `run`, save the model and return the result."""
        settings, pretrained = self.load_settings(record), self.pretrained
        data = PreprocessedCorpus.load(run.state_directory)
        word_teachers = pretrained.load_word_teachers(settings, data.tokenizer, self.device)
        init = pretrained.init.model if pretrained.init else None
        model, criterion, batches = build_training_components(
            settings,
            data.source,
            data.target,
            len(data.tokenizer),
            self.device,
            init,
            pretrained.get_teacher_state_dict(settings),
        )
        if pretrained.lms.models:
            model.load_pretrained_lms(pretrained.lms.models)
        bundle = ModelBundle(model, self._build_text_config(data, settings, record["request"]))
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        distributed, hardware = DistributedContext.get_current(), describe_device(self.device)
        if distributed.world_size > 1:
            hardware = f"{distributed.world_size} x {hardware}"
        log.info(describe_run(settings, parameter_count, hardware))

        validator = self.build_validator(bundle, data, settings)
        validation = ValidationHook(
            validator.evaluate,
            validator.metric_name,
            lambda: distributed.run_on_main_process(lambda: bundle.save(run.directory)),
            settings.techniques.validation_count,
            validator.final_validation_count,
        )
        lm_teachers = model.build_lm_teachers(pretrained.lms.models)
        techniques = Techniques(
            settings.techniques, criterion, bundle, run.directory, word_teachers, lm_teachers
        )
        objective: Objective = ModelLoss(techniques.criterion)
        objective_required_by = None
        if techniques.criterion is not criterion:
            objective_required_by = "distillation or --consistency"
        hooks = {**techniques.hooks, "batch_progress": BatchProgressHook(batches)}
        init_settings = init.settings if init else None
        if stages := model.build_stages(criterion, data.source, batches.seed, init_settings):
            objective = hooks["stages"] = StagesHook(stages, validation)
            objective_required_by = f"the training stages of family={settings.model.family!r}"

        trainer = run_trainer(
            TrainingComponents(
                model,
                objective,
                batches,
                settings.training,
                validation,
                hooks_after_validation=hooks,
                objective_required_by=objective_required_by,
            )
        )
        steps = trainer.state.step
        return {
            **self.finalize_model(bundle, validation, techniques, settings, steps),
            **validator.metadata,
            "steps": steps,
            "epochs": batches.epochs,
            "odc_share": techniques.get_odc_fraction(steps),
            "parameters": parameter_count,
            "device": hardware,
            **measure_usage(trainer, model, criterion, data, techniques.count_passes(steps)),
        }

    def _build_text_config(
        self, data: PreprocessedCorpus, settings: RunSettings, request: Mapping[str, Any]
    ) -> TextConfig:
        # A document model's sources include their context, so its targets stand in for them.
        sentences = data.target if settings.model.is_document_level else data.source
        max_source_length = int(sentences.lengths.max())
        if self.pretrained.init:
            max_source_length = max(max_source_length, self.pretrained.init.text.max_source_length)
        return TextConfig(
            data.tokenizer,
            request["src_lang"],
            request["tgt_lang"],
            max_source_length,
            data.right_to_left,
            data.normalized_vocabulary,
        )


def _count_steps(settings: RunSettings, data_directory: Path) -> int:
    """Return the number of updates in `settings.data.epochs` over the preprocessed corpus."""
    data, training = PreprocessedCorpus.load(data_directory), settings.training
    batches = TranslationBatchIterator(
        data.source, data.target, training.batch_tokens, training.device_tokens, training.seed
    )
    micro_batch_count = sum(1 for _ in batches.iter_epoch_batches(0))
    return math.ceil((settings.data.epochs or 0) * micro_batch_count / batches.grad_accum_steps)


def describe_run(settings: RunSettings, parameter_count: int, hardware: str) -> str:
    """Return two lines that describe the model, and its training on `hardware`."""
    model, training = settings.model, settings.training
    unused_names = get_field_names(HeadSettings) if model.uses_standard_softmax else set()
    model_values = {name: value for name, value in vars(model).items() if name not in unused_names}
    names = ("batch_tokens", "optimiser", "learning_rate", "schedule", "weight_decay", "seed")
    training_values = {name: getattr(training, name) for name in names}
    training_values |= settings.techniques.non_default_fields
    budget = f"{training.steps:,} steps" if training.steps else f"{training.minutes:g} min"
    return (
        f"model: {model.family}, {parameter_count:,} parameters ({_format_values(model_values)})\n"
        f"training: {budget} on {hardware} ({_format_values(training_values)})"
    )


def _format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in values.items() if v is not None)
