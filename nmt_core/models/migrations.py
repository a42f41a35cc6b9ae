"""Migrations from earlier formats. No other module knows an earlier format's names.

Saved files are never rewritten: they are migrated in memory, each time that they are loaded.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nmt_core.errors import UserError

FORMAT_VERSION = 2

# By class: the version-1 name of a submodule or parameter, and its current name.
_VERSION_1_ATTRIBUTES = {
    "TokenEmbedding": {"table": "embed_tokens"},
    "LearnedPositionalEmbedding": {"table": "weight"},
    "MultiHeadAttention": {"query": "q_proj", "key_value": "kv_proj", "output": "out_proj"},
    "RelativeAttention": {"distances": "relative_position_embeddings"},
    "XLAttention": {"distance": "position_proj"},
    "FeedForward": {"expand": "fc1", "contract": "fc2"},
    "EncoderLayer": {"around_self": "self_attn_residual", "around_feed": "ffn_residual"},
    "DecoderLayer": {
        "around_self": "self_attn_residual",
        "around_cross": "cross_attn_residual",
        "around_feed": "ffn_residual",
    },
    "MixtureOfSoftmaxes": {"from_top": "latent_proj", "from_below": "lower_latent_proj"},
    "APT": {"reader": "source_lm", "hint": "distillation_proj"},
    "RNNEncoderLayer": {"passes": "rnns"},
    "LAUCell": {"from_input": "input_proj", "from_state": "hidden_proj"},
    "FixedContext": {"summarise": "context_proj"},
    "Luong": {"combine": "attentional_proj"},
    "AugmentedDecoder": {"aid": "adapter", "heed": "adapter_proj"},
    "LocalCoordinateCoding": {
        "of_anchor": "anchor_proj",
        "of_point": "query_proj",
        "of_both": "interaction_proj",
    },
    "MonolingualReferenceAdapter": {"coding": "local_coding"},
    "BilingualReferenceAdapter": {
        "coding": "local_coding",
        "query": "query_proj",
        "maps": "anchor_regressors",
    },
    "CrossSentenceAdapter": {"sentence": "sentence_rnn", "document": "document_rnn"},
    "WordLanguageModel": {
        "table": "embed_tokens",
        "forwards": "forward_lm",
        "backwards": "backward_lm",
    },
    "ElmanLayer": {"fused": "rnn"},
    "LSTMLayer": {"fused": "rnn"},
    "RecurrentHighwayLayer": {"from_input": "input_proj", "from_state": "hidden_proj"},
    "SRULayer": {"from_input": "input_proj"},
    "SkipGram": {"table": "embed_tokens", "output": "context_embedding"},
}
_VERSION_1_HOOKS = {
    "annealing": "batch_progress",
    "kept": "retention",
    "pace": "lr_decay",
    "squares": "grad_mean_squares",
    "stream": "bptt_loss",
}
# By the current name of a hook: the version-1 keys of its state, and their current names.
_VERSION_1_HOOK_KEYS = {
    "validation": {
        "misses": "num_bad_validations",
        "stage": "interval_index",
        "progress": "last_progress",
        "cost": "last_duration_seconds",
        "averaging": "is_averaging",
        "losses": "valid_losses",
        "mean": "averaged_weights",
        "count": "averaged_step_count",
    },
    "odc": {"misses": "num_bad_validations", "distilled": "distilled_step_count"},
    "stages": {"at": "stage_index"},
    "log": {"size": "byte_offset"},
    "bptt_loss": {"ranks": "world_size"},
}
_VERSION_1_SETTINGS = {"max_tokens": "max_length"}


def migrate_run_record(record: Any) -> Any:
    """Return `record`, the content of a run.json of any format, with the current setting names."""
    for section in ("request", "settings"):
        if isinstance(record, dict) and isinstance(record.get(section), dict):
            record[section] = _rename_keys(record[section], _VERSION_1_SETTINGS)
    return record


def get_hashed_option_name(name: str) -> str:
    """Return the version-1 spelling of the option `name`, under which finished work was hashed."""
    return next((old for old, new in _VERSION_1_SETTINGS.items() if new == name), name)


def validate_format_version(version: int, path: Path) -> None:
    """Raise `UserError` if the file `path`, of format `version`, is too new to read."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version={version}, but this nmt_core reads at most "
            f"{FORMAT_VERSION}; upgrade it to open files saved by a newer one"
        )


def migrate_weights(
    weights: Mapping[str, Tensor], model: nn.Module, version: int
) -> dict[str, Tensor]:
    """Return `weights`, saved in format `version`, under the names that `model` has now."""
    if version == 1:
        return {_migrate_weight_name(name, model): tensor for name, tensor in weights.items()}
    return dict(weights)


def migrate_ngram_tables(tensors: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """Return the `tensors` of a Kneser-Ney model, saved in format `version`, as named now."""
    if version == 1:
        return {name.replace("share.", "discounted_prob."): t for name, t in tensors.items()}
    return dict(tensors)


def migrate_checkpoint(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return the checkpoint `state` of a run that trains `model`, in the current format."""
    if state["format_version"] != 1:
        return state
    state = _rename_keys(state, {"optimisers": "optimizers", "position": "trainer_state"})
    state.setdefault("device_seconds", state["seconds"])  # the earliest checkpoints lack it
    state["model"] = migrate_weights(state["model"], model, 1)
    state["batches"] = _rename_keys(state["batches"], {"place": "offset"})
    state["precision"] = _rename_keys(state["precision"], {"scale": "loss_scale"})
    for optimizer_state in state["optimizers"]:
        optimizer_state["state"] = {
            index: _rename_keys(parameter_state, {"velocity": "momentum_buffer"})
            for index, parameter_state in optimizer_state["state"].items()
        }
    state["hooks"] = _migrate_hook_states(state["hooks"], model)
    return state


def _migrate_hook_states(hooks: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return `hooks`, the version-1 state of each hook by name, in the current format."""
    hooks = _rename_keys(hooks, _VERSION_1_HOOKS)
    hooks.setdefault("batch_progress", {})
    for name in hooks.keys() & _VERSION_1_HOOK_KEYS.keys():
        hooks[name] = _rename_keys(hooks[name], _VERSION_1_HOOK_KEYS[name])
    validation = hooks["validation"]
    validation.setdefault("last_progress", 0.0)  # the earliest checkpoints lack it
    validation["best_weights"] = migrate_weights(validation["best_weights"], model, 1)
    for name in hooks.keys() & {"ema", "grad_mean_squares"}:
        hooks[name] = migrate_weights(hooks[name], model, 1)
    if "odc" in hooks:
        hooks["odc"]["teacher"] = migrate_weights(hooks["odc"]["teacher"], model, 1)
    return hooks


def _rename_keys(values: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in values.items()}


def _migrate_weight_name(name: str, model: nn.Module) -> str:
    """Follow the dotted version-1 `name` through `model`, renaming each segment by its owner.

    The same segment means different things in different classes, and a plug-in's own attributes
    keep their names.
    """
    owner: object = model
    segments = []
    for segment in name.split("."):
        for cls in type(owner).__mro__:
            if cls.__module__.startswith("nmt_core."):
                segment = _VERSION_1_ATTRIBUTES.get(cls.__name__, {}).get(segment, segment)
        segments.append(segment)
        owner = getattr(owner, segment, None)
    return ".".join(segments)
