"""The task of training a Transformer language model, causal or masked, over subwords."""

from collections.abc import Mapping
from typing import Any

from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.distributed import DistributedContext
from nmt_core.inference.scoring import score_texts
from nmt_core.models.serialization import ModelBundle
from nmt_core.settings.training import RunSettings
from nmt_core.tasks.subword import SubwordTask, Validator
from nmt_core.training.usage import describe_usage


class SubwordLMTask(SubwordTask):
    """Validates by the mean log-probability of the validation text's tokens."""

    def build_validator(
        self, bundle: ModelBundle, data: PreprocessedCorpus, settings: RunSettings
    ) -> Validator:
        encoded_lines = bundle.text.tokenizer.encode([line for _, line in data.valid])
        texts = [bundle.text.apply_direction(ids) for ids in encoded_lines]

        def compute_mean_log_prob() -> dict[str, float]:
            log_probs, token_counts = zip(*score_texts(bundle.model, texts), strict=True)
            mean = sum(log_probs) / sum(token_counts)
            return {"log_prob": DistributedContext.get_current().broadcast_object(mean)}

        return Validator(compute_mean_log_prob, "log_prob", final_validation_count=1, metadata={})

    def describe_result(self, result: Mapping[str, Any]) -> str:
        """Return the validation loss in `result`, and the resources that the run used."""
        return (
            f"validation loss {-result['log_prob']:.3f} nats a token "
            f"(step {result['step']:,} of {result['steps']:,})\nused: {describe_usage(result)}"
        )
