"""Translate with `generate` and the weights of an nmt_core model directory: MODEL REQUEST.json."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.peers.hf_model import EOS, PAD, build_pegasus_model

# Patterns in nmt_core's weight names, and their replacements in transformers.
WEIGHT_RENAMES = {
    r"^(en|de)coder\.": r"\1coder.layers.",
    r"^(en|de)coder_norm": r"\1coder.layer_norm",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    "self_attn_residual.norm": "self_attn_layer_norm",
    "cross_attn_residual.norm": "encoder_attn_layer_norm",
    "ffn_residual.norm": "final_layer_norm",
    r"feed_forward\.": "",
    "source_embedding.embed_tokens": "shared",
}


def load_model(directory: Path) -> Any:
    """Return the nmt_core Transformer in `directory` as a transformers model."""
    weights = {}
    for name, weight in load_file(directory / "model.safetensors").items():
        for pattern, replacement in WEIGHT_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if "kv_proj" in name:
            key_weight, value_weight = weight.chunk(2)
            weights[name.replace("kv_proj", "k_proj")] = key_weight
            weights[name.replace("kv_proj", "v_proj")] = value_weight
        else:
            weights[name] = weight
    settings = json.loads((directory / "config.json").read_text())["settings"]
    model = build_pegasus_model(settings, len(weights["shared.weight"])).eval()
    model.final_logits_bias[0] = weights.pop("head.bias")
    unexpected_keys = model.model.load_state_dict(weights, strict=False).unexpected_keys
    assert not unexpected_keys, unexpected_keys
    return model


def translate_ids(
    model: Any, sources: list[list[int]], beam: int, batch_size: int
) -> list[list[int]]:
    """Return the output ids for each of `sources`, which are batched by length."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    outputs = {}
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        rows = [torch.tensor([*sources[index], EOS]) for index in indices]
        source = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        options = {"num_beams": beam, "max_new_tokens": 3 * source.size(1) + 8}
        output_ids = model.generate(source, attention_mask=source != PAD, **options)
        outputs.update(zip(indices, output_ids.tolist(), strict=True))
    return [outputs[index] for index in range(len(sources))]


def main() -> None:
    model = load_model(Path(sys.argv[1]))
    request_path = Path(sys.argv[2])
    request = json.loads(request_path.read_text())
    translate_ids(model, request["sources"][:4], request["beam"], request["batch_size"])  # warm-up
    start_time = time.monotonic()
    ids = translate_ids(model, request["sources"], request["beam"], request["batch_size"])
    request_path.write_text(json.dumps({"seconds": time.monotonic() - start_time, "ids": ids}))


if __name__ == "__main__":
    main()
