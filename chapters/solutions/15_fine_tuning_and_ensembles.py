# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 15: fine-tuning and ensembles
#
# These answer the exercises of [chapter 15](../15_fine_tuning_and_ensembles.py). All numbers on
# this page are computed here, on the synthetic toy corpus.

# %%
import numpy as np

from nmt_core import Translator
from nmt_core.course import Chapter, table, tasks
from nmt_core.course.measures import mean_loss
from nmt_core.models.averaging import average_models

chapter = Chapter("15_fine_tuning_and_ensembles")
task = tasks.toy_task()

# %% [markdown]
# ## 1. Pencil

# %%
probs = np.array([[0.98, 0.01, 0.01], [0.0001, 0.5, 0.4999]])  # [M, V]
assert probs.mean(axis=0).argmax() == 0
assert np.log(probs).mean(axis=0).argmax() == 1

# %% [markdown]
# The first token has an arithmetic mean of 0.49, and wins. The mean of log-probabilities is the log
# of the geometric mean. There the first token has $\sqrt{0.98 \cdot 0.0001} \approx 0.01$, and
# loses to the second with 0.07. The arithmetic mean lets one confident member carry a token, and
# the geometric mean gives every member a veto. Geometric means do not sum to one, so they must be
# normalised again to make a distribution.
#
# ## 2. Weight interpolation
#
# These are the chapter's base run and its run at the full learning rate.

# %%
settings = {"steps": 200, "width": 48, "valid_every": 200, "dropout": 0.0, "subword_type": "bpe"}
base_run = chapter.train(task.general, **settings)
fine_tuned_run = chapter.train(
    task.domain,
    learning_rate=base_run.record["settings"]["learning_rate"],
    init=base_run.directory,
    steps=60,
    valid_every=60,
    warmup=3,
    general=task.general.valid,
)
midpoint = average_models([base_run.directory, fine_tuned_run.directory])
translators = {
    "base model": base_run.translator(),
    "midpoint": Translator.from_bundle(midpoint),
    "fine-tuned": fine_tuned_run.translator(),
}
losses = {}
for label, translator in translators.items():
    losses[label] = np.array(
        [mean_loss(translator, task.general.valid), mean_loss(translator, task.domain.valid)]
    )
table(
    [
        {"model": label, "general domain": f"{general:.2f}", "in-domain": f"{in_domain:.2f}"}
        for label, (general, in_domain) in losses.items()
    ],
    "Cross-entropy in nats per token.",
)
assert all(losses["midpoint"] < (losses["base model"] + losses["fine-tuned"]) / 2)

# %% [markdown]
# The base model's in-domain loss is huge because the library suppresses tokens that were never a
# target in training, and office words are spelt with such tokens. In both domains the midpoint's
# loss is below the mean of the two models' losses. The fine-tuned model started from the base
# model, so its hidden units are in the same order, and the line between the two passes through
# working models. Moving along it lets you choose the trade between the domains after training, with
# no further updates.
#
# ## 3. Identical members

# %%
sources = [source for source, _ in task.general.test]
ensemble = Translator.load([base_run.directory, base_run.directory])
assert ensemble.translate(sources) == base_run.translator().translate(sources)

# %% [markdown]
# The arithmetic and geometric means of equal numbers are equal, so the last term of the
# decomposition is zero. More than that, the mean of two equal distributions is that distribution,
# so the search takes the same steps, at twice the cost.
#
# ## 4. Open
#
# Put a domain tag before each source, as chapter 14 did with `<BT>`, and train on both domains
# together. The toy grammar shows why, from English into German, this can beat any mixture without
# tags: *table* is *Tisch* at home and *Tabelle* in the office, and nothing else in a sentence need
# say which. The price is that you must know the domain of each new sentence, or train a classifier
# to predict it.
