"""The `Hook` base class, and the declared state that hooks share with batch iterators."""

import numpy as np
import pytest

from nmt_core import Hook
from nmt_core.data.bptt import BPTTIterator
from nmt_core.settings.word_lm import BPTTSettings
from nmt_core.training.hooks.reporting import JsonLogHook


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [
        ("before_training", "on_train_begin"),
        ("after_update", "on_step_end"),
        ("after_training", "on_train_end"),
        ("after_saving", "on_save"),
    ],
)
def test_subclass_with_renamed_method_is_rejected(refused, old_name, new_name):
    with refused("OldHook", old_name, new_name):
        type("OldHook", (Hook,), {old_name: lambda *arguments: None})


def test_only_declared_attributes_are_saved_and_restored():
    class CounterHook(Hook):
        state_keys = ("count",)

        def __init__(self, count, label):
            self.count = count
            self.label = label

    resumed = CounterHook(0, "resumed")
    resumed.load_state_dict(CounterHook(7, "saved").state_dict())
    assert vars(resumed) == {"count": 7, "label": "resumed"}


def test_renamed_state_key_is_rejected(tmp_path, refused):
    with refused("JsonLogHook", "missing keys ['byte_offset']", "unexpected keys ['size']"):
        JsonLogHook(tmp_path / "log.jsonl").load_state_dict({"size": 10, "losses": []})
    with refused("BPTTIterator", "missing keys ['offset']"):
        BPTTIterator(np.arange(9), BPTTSettings(columns=2), 1).load_state_dict({"epoch": 1})


def test_saved_state_without_loader_is_rejected(refused):
    class SaveOnlyHook(Hook):
        def state_dict(self):
            return {"count": 7}

    with refused("SaveOnlyHook", "unexpected keys ['count']"):
        SaveOnlyHook().load_state_dict(SaveOnlyHook().state_dict())
