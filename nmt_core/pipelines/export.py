"""Converting a Transformer for CTranslate2, an inference engine with fast 8-bit arithmetic."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.arguments import parse_path
from nmt_core.errors import make_unknown_name_error
from nmt_core.files import PathLike, create_directory_atomically, hash_file
from nmt_core.inference.ctranslate2_engine import (
    EXPORT_CONFIG_FILE,
    EXPORT_WEIGHTS_FILE,
    get_max_positions,
    import_ctranslate2,
)
from nmt_core.layers.positions import RelativeAttention
from nmt_core.models.serialization import ModelBundle
from nmt_core.settings.features import Feature, require_feature

QUANTIZATIONS = ("int8", "float16", "float32")
CTRANSLATE2_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "swiglu": "SWISH"}
SUPPRESSED_TOKEN_BIAS = -1e4  # finite in float16


def export(model: PathLike, out: PathLike, quantisation: str = "int8") -> Path:
    """Convert a Transformer for CTranslate2, and return the path `out`.

    Both `Translator.load` and `ctranslate2.Translator` open the result.

    Args:
        model: The model's directory, `Run` or `Translator`.
        out: The output directory, which must not exist.
        quantisation: The type of the stored weights: "int8", "float16" or "float32".
    """
    if quantisation not in QUANTIZATIONS:
        raise make_unknown_name_error("quantisation", quantisation, QUANTIZATIONS)
    model_path = parse_path(model, "model")
    output_directory = Path(parse_path(out, "out"))
    bundle = ModelBundle.load(model_path)
    require_feature(bundle.model.settings, Feature.EXPORT, model_path)

    tokenizer = bundle.text.tokenizer
    max_positions = get_max_positions(bundle.text)
    spec = _build_transformer_spec(bundle.model, tokenizer.suppressed_token_ids, max_positions)
    vocabulary = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.config.layer_norm_epsilon = 1e-5
    spec.validate()
    spec.optimize(quantization=quantisation)
    with create_directory_atomically(output_directory) as directory:
        spec.save(str(directory))
        checksum = hash_file(directory / EXPORT_WEIGHTS_FILE)
        config = {"quantisation": quantisation, "model_sha256": checksum}
        bundle.text.save(directory, EXPORT_CONFIG_FILE, config)
    return output_directory


def _build_transformer_spec(model: Any, suppressed_token_ids: list[int], max_positions: int) -> Any:
    """Return CTranslate2's specification of the Transformer `model`, with its weights."""
    settings = model.settings
    specs = import_ctranslate2().specs
    options = {
        "pre_norm": settings.norm_position == "pre",
        "rms_norm": settings.norm == "rms",
        "activation": specs.Activation[CTRANSLATE2_ACTIVATIONS[settings.activation]],
        "ffn_glu": settings.activation == "swiglu",
        "relative_position": settings.positions == "relative",
    }
    if settings.positions == "rotary":
        options["rotary_dim"] = settings.width // settings.heads
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(settings.encoder_layers, settings.heads, **options),
        specs.TransformerDecoderSpec(settings.decoder_layers, settings.heads, **options),
    )
    spec.encoder.embeddings[0].weight = _to_numpy(model.source_embedding.embed_tokens.weight)
    spec.decoder.embeddings.weight = _to_numpy(model.target_embedding.embed_tokens.weight)
    spec.decoder.projection.weight = _to_numpy(model.head.weight)
    spec.decoder.projection.bias = _to_numpy(model.head.bias).copy()
    spec.decoder.projection.bias[suppressed_token_ids] = SUPPRESSED_TOKEN_BIAS
    for stack_spec, embedding, layers, final_norm in (
        (spec.encoder, model.source_embedding, model.encoder, model.encoder_norm),
        (spec.decoder, model.target_embedding, model.decoder, model.decoder_norm),
    ):
        if embedding.positions:
            encodings = embedding.positions(torch.zeros(1, max_positions, settings.width))[0]
            stack_spec.position_encodings.encodings = _to_numpy(encodings)
        if settings.norm_position == "pre":
            _copy_norm(stack_spec.layer_norm, final_norm)
        for layer_spec, layer in zip(stack_spec.layer, layers, strict=True):
            _copy_self_attention(layer_spec.self_attention, layer)
            _copy_feed_forward(layer_spec.ffn, layer)
    for layer_spec, layer in zip(spec.decoder.layer, model.decoder, strict=True):
        _copy_cross_attention(layer_spec.attention, layer)
    return spec


def _copy_self_attention(spec: Any, layer: Any) -> None:
    attention = layer.self_attention
    _copy_linear(spec.linear[0], attention.q_proj, attention.kv_proj)
    _copy_linear(spec.linear[1], attention.out_proj)
    _copy_norm(spec.layer_norm, layer.self_attn_residual.norm)
    if isinstance(attention, RelativeAttention):
        embeddings = attention.relative_position_embeddings
        spec.relative_position_keys = _to_numpy(embeddings)
        spec.relative_position_values = _to_numpy(torch.zeros_like(embeddings))  # we have none


def _copy_cross_attention(spec: Any, layer: Any) -> None:
    attention = layer.cross_attention
    _copy_linear(spec.linear[0], attention.q_proj)
    _copy_linear(spec.linear[1], attention.kv_proj)
    _copy_linear(spec.linear[2], attention.out_proj)
    _copy_norm(spec.layer_norm, layer.cross_attn_residual.norm)


def _copy_feed_forward(spec: Any, layer: Any) -> None:
    _copy_linear(spec.linear_0, layer.feed_forward.fc1)
    if hasattr(spec, "linear_0_noact"):  # CTranslate2 stores SwiGLU's two halves separately
        gate_spec = spec.linear_0
        value_spec = spec.linear_0_noact
        gate_spec.weight, value_spec.weight = np.split(gate_spec.weight, 2)
        gate_spec.bias, value_spec.bias = np.split(gate_spec.bias, 2)
    _copy_linear(spec.linear_1, layer.feed_forward.fc2)
    _copy_norm(spec.layer_norm, layer.ffn_residual.norm)


def _copy_linear(spec: Any, *projections: nn.Linear) -> None:
    """Set `spec` to one linear layer whose output concatenates those of `projections`."""
    spec.weight = _to_numpy(torch.cat([projection.weight for projection in projections]))
    spec.bias = _to_numpy(torch.cat([projection.bias for projection in projections]))


def _copy_norm(spec: Any, norm: Any) -> None:
    spec.gamma = _to_numpy(norm.weight)
    if isinstance(norm, nn.LayerNorm):
        spec.beta = _to_numpy(norm.bias)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
