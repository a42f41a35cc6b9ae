# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 20: RecoverSAT
#
# These answer the exercises of [chapter 20](../20_recoversat.py).

# %%
from random import Random
from statistics import mean

import torch

from nmt_core.course import note
from nmt_core.data.segments import split_target
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.layers.attention import causal_mask
from nmt_core.models.semi_autoregressive import (
    RecoverSAT,
    build_step_mask,
    compute_segment_positions,
)
from nmt_core.settings.models import RecoverSATSettings

# %% [markdown]
# ## 1. Pencil
#
# Each segment generates four tokens and then EOS, which is five steps, against a Transformer's 21.
# If one is deleted, the other four have at best five tokens each, in six steps. Ten equal segments
# take three steps, so doubling $K$ gains at most a factor of 5/3. The EOS step does not shrink.
#
# ## 2. Random splits

# %%
generator = Random(0)
splits = [split_target(list(range(20)), 5, True, generator) for _ in range(2000)]
mean_max_length = mean(max(map(len, segments)) for segments in splits)
note(f"Computed here: the longest of five random segments has {mean_max_length:.1f} tokens.")
assert 8 < mean_max_length < 9.5

# %% [markdown]
# That is over twice the 4 of an equal split. With the EOS step, a model that imitated random splits
# would take nearly twice as many passes.
#
# ## 3. One segment
#
# With one BOS, each input's position equals its index, so $\pi(v) \le \pi(u)$ becomes $v \le u$.

# %%
_, (positions,) = compute_segment_positions(torch.tensor([[BOS, 10, 11, 12, 13]]))
assert build_step_mask(positions).equal(causal_mask(5, positions.device))

# %% [markdown]
# ## 4. No segment embeddings

# %%
torch.manual_seed(1)
model = RecoverSAT(RecoverSATSettings(width=32, segments=3), vocab_size=50).eval()
source, first_step = torch.tensor([[10, 11, 12, EOS]]), torch.tensor([[BOS, BOS, BOS]])
(hidden,) = model(source, first_step)  # [K, D]
assert not hidden[0].allclose(hidden[1], atol=1e-3)

torch.nn.init.zeros_(model.target_embedding.segments.weight)
(hidden,) = model(source, first_step)
torch.testing.assert_close(hidden, hidden[0].expand(3, -1))

# %% [markdown]
# The three hidden states are identical, so the segments generate the same token. Their next inputs
# are then identical too, and so on. No training can break this symmetry: greedy decoding generates
# $K$ copies of one segment, up to the tokens that the search forbids in the first.
#
# ## 5. Open
#
# A hypothesis is now a grid of $K$ segments, and a step extends it by $K$ tokens at once. Given the
# grid they are independent, so the best few extensions can be found from each segment's best few
# tokens. Two things are harder. Many grids give the same sentence, and their probabilities should
# be added. And the tokens of a deleted segment lower the probability without adding length, which
# distorts a length penalty.
