"""The task of training a translation model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from nmt_core.data.formats import Pair
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.distributed import DistributedContext
from nmt_core.evaluation.scores import Scorer
from nmt_core.inference.translator import Translator
from nmt_core.models.serialization import ModelBundle
from nmt_core.settings.training import RunSettings
from nmt_core.tasks.forgetting import describe_forgetting, measure_forgetting
from nmt_core.tasks.sequence_distillation import distill_corpus
from nmt_core.tasks.subword import SubwordTask, Validator
from nmt_core.tasks.techniques import Techniques
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.lifecycle import RunTrainer
from nmt_core.training.run import Run
from nmt_core.training.usage import describe_usage


@dataclass
class TranslationTask(SubwordTask):
    """Validates by the BLEU of greedy translations."""

    general_pairs: list[Pair] = field(default_factory=list)  # to measure forgetting after --init

    def build_request(self) -> dict[str, Any]:
        request = super().build_request()
        # Fail now, not at the first validation, if BLEU's tokenizer is not installed.
        references = [target for _, target in islice(self.valid_corpus or self.corpus, 200)]
        Scorer(references, self.corpus.tgt_lang, self.planned_settings.training.bleu_tokenizer)
        return request

    def train(self, run: Run, record: Mapping[str, Any], run_trainer: RunTrainer) -> dict[str, Any]:
        settings = self.load_settings(record)
        if self.pretrained.teachers and settings.techniques.uses_sequence_distillation:
            distill_corpus(run.state_directory, self.pretrained, settings, str(self.device))
        return super().train(run, record, run_trainer)

    def build_validator(
        self, bundle: ModelBundle, data: PreprocessedCorpus, settings: RunSettings
    ) -> Validator:
        references = [target for _, target in data.valid]
        scorer = Scorer(references, bundle.text.tgt_lang, settings.training.bleu_tokenizer)
        translator = Translator.from_bundle(bundle, quiet=True)
        # Preprocessing has normalized these sources, and every one of them must test the model.
        translator.normalizes_lines = translator.copies_lines = False
        if self.general_pairs == data.valid:
            self.general_pairs = []

        final_validation_count = 1 if settings.techniques.average == "off" else 2
        final_validation_count += round(3 * len(self.general_pairs) / len(data.valid))
        evaluate = partial(validate_translator, translator, data.valid, scorer)
        metadata = {"bleu_signature": scorer.get_signature("bleu")}
        return Validator(evaluate, "bleu", final_validation_count, metadata)

    def finalize_model(
        self,
        bundle: ModelBundle,
        validation: ValidationHook,
        techniques: Techniques,
        settings: RunSettings,
        steps: int,
    ) -> dict[str, Any]:
        """Try the averaged weights and measure forgetting, if the run asks for either."""
        scores: dict[str, Any] = validation.best
        if settings.techniques.average != "off":
            scores = _select_final_weights(bundle, validation, techniques, steps)
            validation.on_best()
        if self.pretrained.init and self.general_pairs:
            measure = partial(
                measure_forgetting,
                self.pretrained.init,
                bundle,
                self.general_pairs,
                settings.training.bleu_tokenizer,
            )
            general_scores = DistributedContext.get_current().run_on_main_process(measure)
            scores = scores | {"general": general_scores}
        return scores

    def describe_result(self, result: Mapping[str, Any]) -> str:
        """Return the validation scores in `result`, and the resources that the run used."""
        lines = [
            f"validation BLEU {result['bleu']:.2f}, chrF {result['chrf']:.2f} (greedy, "
            f"step {result['step']:,} of {result['steps']:,}; {result['bleu_signature']})"
        ]
        if "final_weights" in result:
            kept = "average" if result["final_weights"] == "average" else "best single checkpoint"
            lines.append(
                f"kept the {kept} (BLEU of the average {result['average_bleu']:.2f}, "
                f"of the best single checkpoint {result['best_single_bleu']:.2f})"
            )
        if "general" in result:
            lines.append(describe_forgetting(result["general"]))
        lines.append(f"used: {describe_usage(result)}")
        return "\n".join(lines)


def _select_final_weights(
    bundle: ModelBundle, validation: ValidationHook, techniques: Techniques, steps: int
) -> dict[str, Any]:
    """Load the averaged weights, unless the best checkpoint validates better; return the scores."""
    bundle.model.eval().load_state_dict(techniques.compute_average())
    scores, best = validation.evaluate(), validation.best
    comparison = {"average_bleu": scores["bleu"], "best_single_bleu": best["bleu"]}
    if scores["bleu"] >= best["bleu"]:
        return scores | comparison | {"step": steps, "final_weights": "average"}
    bundle.model.load_state_dict(validation.best_weights)
    return best | comparison | {"final_weights": "best_single"}


def validate_translator(
    translator: Translator, pairs: list[Pair], scorer: Scorer, **search: Any
) -> dict[str, float]:
    """Return the BLEU and chrF of greedy translations of `pairs`, with the options `search`.

    This is a collective call: each rank translates a shard of the sentences.
    """
    distributed = DistributedContext.get_current()
    sources = [source for source, _ in pairs]
    if translator.context:  # a document cannot be sharded
        return distributed.broadcast_object(scorer(translator.translate(sources, beam=1, **search)))
    world_size = distributed.world_size
    local_sources = sources[distributed.rank :: world_size]
    local_translations = translator.translate(local_sources, beam=1, batch_size=256, **search)
    shards = distributed.all_gather_object(local_translations)
    return scorer([shards[i % world_size][i // world_size] for i in range(len(pairs))])
