"""Saving and restoring a declared list of attributes, for batch iterators and hooks."""

from collections.abc import Collection, Mapping
from typing import Any

from nmt_core.errors import UserError


class Checkpointable:
    """An object whose attributes `state_keys` are saved in checkpoints."""

    state_keys: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes `state_keys` by name. They must be tensors or built-in types."""
        return {key: getattr(self, key) for key in self.state_keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the attributes `state_keys`.

        Args:
            state: What `state_dict` returned. A missing or unexpected key raises `UserError`.
        """
        validate_state_keys(state, self.state_keys, type(self).__name__)
        for key in self.state_keys:
            setattr(self, key, state[key])


def validate_state_keys(state: Mapping[str, Any], keys: Collection[str], owner_name: str) -> None:
    """Raise `UserError` unless `state`, saved for `owner_name`, has exactly the `keys`.

    Without this check a renamed attribute would silently keep its default when a run resumes.
    """
    missing_keys = [key for key in keys if key not in state]
    unexpected_keys = [key for key in state if key not in keys]
    if missing_keys or unexpected_keys:
        raise UserError(
            f"the checkpoint does not match {owner_name}: "
            f"missing keys {missing_keys}, unexpected keys {unexpected_keys}"
        )
