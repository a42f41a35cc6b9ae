# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 14: back-translation
#
# These answer the exercises of [chapter 14](../14_back_translation.py). All numbers on this page
# are computed here, and the models are trained on the synthetic toy corpus.

# %%
from dataclasses import replace

import torch

from nmt_core.course import Chapter, table
from nmt_core.course.measures import mean_loss

chapter = Chapter("14_back_translation")
full_corpus = chapter.corpus("toy", "de", "en")
corpus = replace(
    full_corpus,
    train=full_corpus.train[:400],
    valid=full_corpus.valid[:60],
    test=full_corpus.test[:200],
)
monolingual = [english for _, english in full_corpus.train[400:1600]]
settings = {"steps": 200, "width": 48, "valid_every": 200, "dropout": 0.0}
baseline = chapter.train(corpus, **settings, subword_type="bpe")

# %% [markdown]
# ## 1. Pencil
#
# The repeat count is the rounded ratio of the two sizes. The number of epochs is the number of
# sentences that training consumes, divided by the size of the mixture.

# %%
repeat_count = round(284.3 / 44.2)
mixture_size = repeat_count * 44.2e6 + 284.3e6
epochs = 40_000 * 512_000 / 30 / mixture_size
print(f"repeat_count = {repeat_count}")
print(f"a synthetic pair is seen {epochs:.1f} times, an authentic one {repeat_count * epochs:.1f}")
assert repeat_count == 6

# %% [markdown]
# At that scale there is little chance to memorise synthetic pairs, since most are seen only once.
#
# ## 2. Copied monolingual data
#
# We pass the copies as synthetic pairs, so they are tagged. Then we measure the cross-entropy of
# the test set's English, given its German and given the English itself.

# %%
copied_pairs = [(line, line) for line in monolingual]
copy_run = chapter.train(corpus, synthetic=copied_pairs, subwords=baseline.directory, **settings)

test_copies = [(english, english) for _, english in corpus.test]
translation_losses, copy_losses = {}, {}
for label, run in {"baseline": baseline, "with copies": copy_run}.items():
    translation_losses[label] = mean_loss(run.translator(), corpus.test)
    copy_losses[label] = mean_loss(run.translator(), test_copies)
table(
    [
        {
            "system": label,
            "German source": f"{translation_losses[label]:.2f}",
            "English source": f"{copy_losses[label]:.2f}",
        }
        for label in copy_losses
    ],
    "Cross-entropy in nats per token.",
)
assert copy_losses["with copies"] < copy_losses["baseline"]

# %% [markdown]
# The model has learnt to copy English, even without the tag: the language of the source is a tag in
# itself. Copies train the embeddings of rare English words, and teach cross-attention to follow the
# source and to carry a name across unchanged. That can help when pairs are very scarce. But they
# say nothing about which German word means which English one, and a model that can copy need not
# learn the prior $p(y)$ at all. Half of its updates also go to a task that it will never be set.
#
# ## 3. The mixture
#
# Without a tag the model sees the mean of the two joint distributions. With a tag, `<BT> Bank` and
# `Bank` are different sources, and each gets its own column of the table.

# %%
backward_probs = torch.tensor([[0.75, 0.25, 0.0], [0.4, 0.0, 0.6]])  # q(x | y) [Y, X]
authentic_joint = torch.tensor([[0.8], [0.2]]) * backward_probs
synthetic_joint = torch.tensor([[0.2], [0.8]]) * backward_probs
joint_probs = {
    "without a tag": (authentic_joint + synthetic_joint) / 2,  # [Y, X]
    "with a tag": torch.cat([authentic_joint, synthetic_joint], dim=1) / 2,  # [Y, 2X]
}
for label, joint in joint_probs.items():
    print(f"{label}: p(bench | Bank) = {joint[1, 0] / joint[:, 0].sum():.2f}")

# %% [markdown]
# Without a tag the answer is $(0.08 + 0.32) / (0.68 + 0.47) = 0.35$, between the two sets of data.
# With a tag it is the baseline's 0.12: a table shares nothing between its columns, so the synthetic
# pairs have no effect on untagged sources. A neural model does share its parameters, and so learns
# from both. But the tag permits it to keep the two apart, and that includes their priors. If the
# prior of the monolingual data is just what you want, try training without the tag.
#
# ## 4. Open
#
# This is *iterative* back-translation, and it needs monolingual data in both languages. Only the
# authentic pairs say which word means which. The loop spreads that knowledge to new contexts, but
# an error on which both models agree is consistent with all the monolingual data, and is fed back
# for ever. With beam search, each round also loses more of the rare translations. Expect each round
# to gain less than the last, and stop by the validation score.
