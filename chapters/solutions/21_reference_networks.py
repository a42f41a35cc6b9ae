# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 21: reference networks and document context
#
# These answer the exercises of [chapter 21](../21_reference_networks.py).

# %%
from collections import Counter

import torch

from nmt_core.course import note
from nmt_core.data.toy import corpus as toy
from nmt_core.layers.refnet import BilingualReferenceAdapter, LocalCoordinateCoding
from nmt_core.settings.models import BRefNetSettings

_ = torch.manual_seed(1)

# %% [markdown]
# ## 1. Pencil
#
# A and C. The second A does not take a new slot. Its key and value are averaged into the existing
# one, which becomes the most recently used. So C evicts B.
#
# ## 2. One anchor

# %%
adapter = BilingualReferenceAdapter(BRefNetSettings(width=8, anchors=1, anchor_width=4))
y, s, c = torch.randn(3, 5, 8)
prediction, _ = adapter.compute_context(y, s, c, adapter_state=None)
matrix, bias = adapter.anchor_regressors.weight[:, :-1], adapter.anchor_regressors.weight[:, -1]
torch.testing.assert_close(prediction, adapter.project_query(y, s, c) @ matrix.T + bias)

# %% [markdown]
# A softmax over one score is 1, so the prediction is $A_1 u + b_1$ wherever $u$ lies.
#
# ## 3. The majority baseline


# %%
def count_pronouns(document_count, split):
    """Count the first German words of the second and fourth sentences of toy documents."""
    documents = toy.documents(document_count, split)
    return Counter(german.split()[0] for document in documents for _, german in document[1::2])


((majority_pronoun, _),) = count_pronouns(500, "train").most_common(1)
test_counts = count_pronouns(100, "test")
accuracy = test_counts[majority_pronoun] / test_counts.total()
note(f"Computed here: always generating {majority_pronoun} has an accuracy of {accuracy:.0%}.")
assert 0.25 < accuracy < 0.42

# %% [markdown]
# The three genders are equally likely, so this differs from one third only by sampling error.
#
# ## 4. No fitting

# %%
points = torch.randn(500, 128)
coding = LocalCoordinateCoding(anchor_count=100, width=128)
coding.init_anchors(points[:100])
with torch.no_grad():
    used_count = len(coding(points[100:]).argmax(dim=1).unique())
note(f"Computed here: {used_count} of 100 unfitted anchors have the largest weight for some point.")
assert used_count > 85

# %% [markdown]
# Nearly all of them, as in the recorded M-RefNet, although nothing was trained and the points have
# no structure. The statistic rules out a collapse. It cannot show that the anchors learnt anything.
#
# ## 5. Open
#
# A way to *find* the antecedent. The cache is queried with the current context vector, here that of
# *It*, which need not resemble the key of any noun. A learnt query could select the most recent
# noun. The decoder would probably need fine-tuning too, since a frozen output layer takes the
# hidden state that generated *Tisch* as a reason to generate *Tisch*, and not *Er*.
