"""The safetensors file of a model, with a checksum in its metadata and only finite values."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from nmt_core.errors import UserError
from nmt_core.files import wrap_load_errors
from nmt_core.models.migrations import FORMAT_VERSION, validate_format_version

# The header is one key with a JSON value, because safetensors writes several in random order.
# It holds the format version too: config.json is a separate write, and may be interrupted.
HEADER_KEY = "nmt_core"


def compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the names, types, shapes and bytes of the CPU `tensors`."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        checksum.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def serialize_weights(tensors: dict[str, Tensor], path: Path) -> bytes:
    """Return the content of the weights file `path`. Equal `tensors` give equal bytes."""
    _require_finite(tensors, f"cannot save {path}")
    header = {"format_version": FORMAT_VERSION, "sha256": compute_checksum(tensors)}
    return safetensors.torch.save(tensors, {HEADER_KEY: json.dumps(header)})


def read_weights(path: Path) -> tuple[dict[str, Tensor], int]:
    """Return the tensors in the file `path` and their format version, verifying any checksum."""
    with wrap_load_errors(path), safetensors.safe_open(path, framework="pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        header = json.loads((file.metadata() or {}).get(HEADER_KEY, "{}"))
    version = header.get("format_version", 1)
    validate_format_version(version, path)
    if "sha256" in header:
        verify_checksum(path, compute_checksum(tensors), header["sha256"])
    _require_finite(tensors, f"cannot load {path}")
    return tensors, version


def verify_checksum(path: Path, actual: str, expected: str) -> None:
    """Raise `UserError` if the `actual` checksum of the file `path` differs from `expected`."""
    if actual != expected:
        raise UserError(
            f"{path} is damaged: its checksum is {actual[:12]}, expected {expected[:12]}; "
            "copy the model again"
        )


def get_unique_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state of `model` on the CPU, with each tied weight once, under its first name."""
    unique_names = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    return {
        name: tensor.detach().cpu().contiguous()
        for name, tensor in model.state_dict().items()
        if name in unique_names
    }


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    """Copy `weights`, read from the file `path`, into `model`. Names and shapes must match."""
    expected = get_unique_state_dict(model)
    validate_tensors(weights, {name: tensor.shape for name, tensor in expected.items()}, path)
    result = model.load_state_dict(weights, strict=False)
    tied_names = model.state_dict().keys() - expected.keys()
    assert set(result.missing_keys) == tied_names and not result.unexpected_keys, result


def validate_tensors(
    tensors: Mapping[str, Tensor], expected_shapes: Mapping[str, torch.Size | None], path: Path
) -> None:
    """Raise `UserError` unless the `tensors` of the file `path` have the `expected_shapes`.

    An expected shape of None matches any shape.
    """
    missing = [name for name in expected_shapes if name not in tensors]
    unexpected = [name for name in tensors if name not in expected_shapes]
    mismatched = [
        f"{name} has shape {list(tensors[name].shape)}, expected {list(shape)}"
        for name, shape in expected_shapes.items()
        if name in tensors and shape is not None and tensors[name].shape != shape
    ]
    problems = [
        *mismatched,
        *(f"{name} is missing" for name in missing),
        *(f"{name} is unexpected" for name in unexpected),
    ]
    if problems:
        raise UserError(
            f"{path} does not match config.json: {problems[0]} ({len(mismatched)} mismatched "
            f"tensors, {len(missing)} missing, {len(unexpected)} unexpected)"
        )


def _require_finite(tensors: Mapping[str, Tensor], context: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{context}: {name} has NaN or infinite values, expected finite ones")
