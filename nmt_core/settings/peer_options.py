"""What fairseq, transformers and JoeyNMT call our options.

The table gives the error for an unknown option, and the tables of docs/other-toolkits.md. These
names are not aliases: none of them is accepted.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from nmt_core.errors import UserError, make_unknown_name_error


class PeerOption(NamedTuple):
    """One of our options, and its nearest equivalents in each toolkit, separated by spaces."""

    name: str  # as a Python keyword
    meaning: str
    fairseq: str = ""
    transformers: str = ""
    joeynmt: str = ""
    former_name: str = ""  # in an earlier release of this library

    @property
    def other_names(self) -> set[str]:
        """The equivalents and the former name, as Python keywords."""
        names = " ".join((self.fairseq, self.transformers, self.joeynmt, self.former_name))
        return {to_keyword(name) for name in names.split()}


# fmt: off
# Arguments of `train` that are not settings, and so are not keys of a --config file.
TRAINING_ARGUMENTS = (
    PeerOption("out", "output directory", "--save-dir", "output_dir", "model_dir"),
    PeerOption("train", "training pairs", "--trainpref", "", "train"),
    PeerOption("valid", "validation pairs", "--validpref", "", "dev"),
    PeerOption("src_lang", "source language", "--source-lang"),
    PeerOption("tgt_lang", "target language", "--target-lang"),
    PeerOption("preset", "architecture", "--arch"),
    PeerOption("init", "model to fine-tune", "--finetune-from-model", "", "load_model"),
    PeerOption("device", "CPU or GPU", "--cpu", "use_cpu", "use_cuda"),
)
TRAINING_OPTIONS = (
    PeerOption("steps", "number of updates", "--max-update", "max_steps", "updates"),
    PeerOption("epochs", "number of epochs", "--max-epoch", "num_train_epochs", "epochs"),
    PeerOption("minutes", "time limit, in minutes", "--stop-time-hours"),
    PeerOption("batch_tokens", "batch size, in tokens per update",
               "--max-tokens --batch-size", "per_device_train_batch_size", "batch_size"),
    PeerOption("device_tokens", "tokens per forward pass; gradients accumulate to --batch-tokens",
               "--update-freq", "gradient_accumulation_steps", "batch_multiplier"),
    PeerOption("max_length", "longest training sentence, in tokens",
               "--max-source-positions --max-target-positions", "", "max_length",
               former_name="max_tokens"),
    PeerOption("optimiser", "optimizer", "--optimizer", "optim", "optimizer"),
    PeerOption("learning_rate", "peak learning rate", "--lr", "learning_rate", "learning_rate"),
    PeerOption("schedule", "learning rate schedule",
               "--lr-scheduler", "lr_scheduler_type", "scheduling"),
    PeerOption("warmup", "warm-up updates",
               "--warmup-updates", "warmup_steps", "learning_rate_warmup"),
    PeerOption("weight_decay", "weight decay", "--weight-decay", "weight_decay", "weight_decay"),
    PeerOption("clip", "maximum gradient norm", "--clip-norm", "max_grad_norm", "clip_grad_norm"),
    PeerOption("label_smoothing", "label smoothing",
               "--label-smoothing", "label_smoothing_factor", "label_smoothing"),
    PeerOption("precision", "mixed precision", "--fp16 --bf16", "fp16 bf16", "fp16"),
    PeerOption("checkpoint_activations", "activation checkpointing",
               "--checkpoint-activations", "activation_checkpointing gradient_checkpointing"),
    PeerOption("compile", "torch.compile", "", "torch_compile"),
    PeerOption("valid_every", "updates between validations",
               "--validate-interval-updates", "eval_steps", "validation_freq"),
    PeerOption("checkpoint_every", "updates between checkpoints",
               "--save-interval-updates", "save_steps"),
    PeerOption("keep", "checkpoints to keep",
               "--keep-best-checkpoints", "save_total_limit", "keep_best_ckpts"),
    PeerOption("patience", "early stopping", "--patience", "early_stopping_patience"),
    PeerOption("seed", "random seed", "--seed", "seed", "random_seed"),
)
MODEL_OPTIONS = (
    PeerOption("vocab_size", "vocabulary size", "", "vocab_size", "voc_limit"),
    PeerOption("width", "embedding and hidden size",
               "--encoder-embed-dim --decoder-embed-dim", "d_model", "hidden_size embedding_dim"),
    PeerOption("feed_forward", "inner size of the feed-forward networks",
               "--encoder-ffn-embed-dim --decoder-ffn-embed-dim",
               "encoder_ffn_dim decoder_ffn_dim", "ff_size"),
    PeerOption("heads", "attention heads", "--encoder-attention-heads --decoder-attention-heads",
               "encoder_attention_heads decoder_attention_heads", "num_heads"),
    PeerOption("encoder_layers", "encoder depth",
               "--encoder-layers", "encoder_layers", "num_layers"),
    PeerOption("decoder_layers", "decoder depth",
               "--decoder-layers", "decoder_layers", "num_layers"),
    PeerOption("activation", "activation function",
               "--activation-fn", "activation_function", "activation"),
    PeerOption("norm_position", "pre-LN or post-LN",
               "--encoder-normalize-before --decoder-normalize-before", "", "layer_norm"),
    PeerOption("positions", "positional encoding", "--encoder-learned-pos --decoder-learned-pos"),
    PeerOption("tie_embeddings", "weight tying",
               "--share-all-embeddings", "tie_word_embeddings", "tied_embeddings tied_softmax"),
    PeerOption("dropout", "dropout probability", "--dropout", "dropout", "dropout"),
)
SEARCH_OPTIONS = (
    PeerOption("beam", "beam size", "--beam", "num_beams", "beam_size"),
    PeerOption("length_penalty", "length penalty", "--lenpen", "length_penalty", "beam_alpha"),
    PeerOption("nbest", "hypotheses per sentence", "--nbest", "num_return_sequences", "n_best"),
    PeerOption("batch_size", "sentences per batch",
               "--batch-size", "per_device_eval_batch_size", "batch_size"),
    PeerOption("max_output_ratio", "maximum output length, relative to the source",
               "--max-len-a --max-len-b", "max_new_tokens max_length", "max_output_length"),
    PeerOption("sample", "sampling", "--sampling", "do_sample"),
    PeerOption("temperature", "sampling temperature", "--temperature", "temperature"),
    PeerOption("top_k", "top-k sampling", "--sampling-topk", "top_k"),
    PeerOption("top_p", "nucleus sampling", "--sampling-topp", "top_p"),
    PeerOption("epsilon", "epsilon sampling", "", "epsilon_cutoff"),
    PeerOption("passes", "mask-predict iterations", "--iter-decode-max-iter"),
    PeerOption("given", "forced decoding", "--score-reference"),
    PeerOption("alignments", "word alignments", "--print-alignment"),
    PeerOption("attention", "attention weights", "", "output_attentions", "return_attention"),
)
# fmt: on
PEER_OPTIONS = (*TRAINING_ARGUMENTS, *TRAINING_OPTIONS, *MODEL_OPTIONS, *SEARCH_OPTIONS)


def to_keyword(option: str) -> str:
    """Return the flag or keyword `option` as a keyword: --batch-tokens is batch_tokens."""
    return option.lstrip("-").replace("-", "_")


def describe_equivalents(
    name: str, known_names: Collection[str], format_name: Callable[[str], str] = repr
) -> str:
    """Return our options that correspond to another toolkit's option `name`, or "" if none does.

    Args:
        name: The unknown flag or keyword.
        known_names: The keywords of the options that may be suggested.
        format_name: Spells a keyword for the message.
    """
    return " or ".join(
        f"{format_name(option.name)} ({option.meaning})"
        for option in PEER_OPTIONS
        if option.name in known_names and to_keyword(name) in option.other_names
    )


def make_unknown_setting_error(
    name: str, known_names: Collection[str], kind: str = "setting"
) -> UserError:
    """Return the error for the unknown keyword or TOML key `name`, of the given `kind`.

    It suggests our equivalent among `known_names`, or else the closest spelling.
    """
    if equivalents := describe_equivalents(name, known_names):
        return UserError(f"unknown {kind} {name!r}; use {equivalents}")
    return make_unknown_name_error(kind, name, known_names)
