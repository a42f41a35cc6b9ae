# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 17: the WMT20 system
#
# These answer the exercises of [chapter 17](../17_the_wmt20_system.py). The systems on this page
# train for a few updates each. They show the mechanism, and cannot translate.

# %%
import logging
from tempfile import TemporaryDirectory

from nmt_core import UserError, system
from nmt_core.course import tasks

logging.disable(logging.INFO)  # hides the library's progress messages
task = tasks.toy_task(in_domain=30, mono=12)
datasets = task.texts | {"train": task.general.train[:60], "general": None}
datasets |= {"valid": task.domain.valid[:3], "test": task.domain.test[:3]}
TINY = {"steps": 4, "width": 16, "encoder_layers": 1, "decoder_layers": 1, "feed_forward": 32}
TINY |= {"subword_type": "bpe", "members": 2, "nbest": 2, "valid_every": 100}

# %% [markdown]
# ## 1. Pencil
#
# In stage (d) a point cost $3 \cdot 1{,}440 / 0.6 = 7{,}200$ USD, and in stage (e)
# $4 \cdot 1{,}440 / 0.2 = 28{,}800$ USD. Fine-tuning gained 2.2 points with no new model at all.
# The last points are for winning, and few products need them. Note also that 0.2 BLEU is small
# enough to be sampling noise of the test set.
#
# ## 2. Cache invalidation

# %%
with TemporaryDirectory() as output_directory:
    cache_directory = system(out=output_directory, **datasets, **TINY).directory / "stages"
    existing_artifacts = set(cache_directory.iterdir())
    system(out=output_directory, fine_tune_rate=0.1, **datasets, **TINY)
    new_artifacts = set(cache_directory.iterdir()) - existing_artifacts

new_names = {path.name.rpartition("-")[0] for path in new_artifacts}
print(sorted(new_names))
assert {"backward-tuned", "synthetic", "member-1-tuned"} <= new_names
assert new_names.isdisjoint({"baseline", "backward", "transformer-lm", "masked-lm"})

# %% [markdown]
# Every fine-tuned model is new, of course. The surprise is `synthetic`: the backward model is
# fine-tuned before it translates, so the back-translation is repeated. If its output differs in
# even one sentence, the members that train on it are rebuilt from scratch. If not, the change stops
# there, as in the fifth call of the chapter's small pipeline. The baseline and the language models
# are cache hits either way.
#
# ## 3. A leak

# %%
leaky_datasets = datasets | {"test": datasets["test"] + datasets["valid"][:1]}
with TemporaryDirectory() as output_directory:
    try:
        system(out=output_directory, **leaky_datasets, **TINY)
    except UserError as error:
        print(error)
    else:
        raise AssertionError("expected a UserError for the pair in both valid and test")

# %% [markdown]
# It is refused before anything is trained. Dropping the pair silently would change your test set,
# and so make your score incomparable with everyone else's. Training data is different: nobody
# compares it, so overlapping pairs are simply removed from it.
#
# ## 4. Remove the confound
#
# Start from the model of stage (b), which is in the cache. Train it further exactly as stage (c)
# does, with the same number of updates, learning rate, schedule and fresh optimizer state, but on
# the data of stage (b). Call the result (c′). Then (c′) minus (b) is the effect of longer training,
# and (c) minus (c′) is the effect of changing to the in-domain pairs. By the recorded table this
# costs about five minutes for each seed. Use several seeds, and a paired bootstrap for each
# difference.
#
# To compare the two languages you would also need the same `fine_tune_share` in both. Even then the
# corpora would differ, so the result would be about these two tasks, and not about German and
# Japanese.
#
# ## 5. Open
#
# Use sequence-level knowledge distillation, as in [chapter 9](../09_distillation.py).
# `nmt train --teacher my-system` translates the training sources with the whole system once, and
# trains one small model on the result. Give the student in-domain sources above all. They need no
# references, so monolingual *source* text is useful at last. Then compare the student with the
# equal-compute control, which is already a single model.
