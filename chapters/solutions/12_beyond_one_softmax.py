# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 12: beyond one softmax
#
# These answer the exercises of [chapter 12](../12_beyond_one_softmax.py).

# %%
import torch
from torch.linalg import matrix_rank

from nmt_core.course import note
from nmt_core.layers.mixture_of_softmaxes import build_head
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.word_lm import WordLMSettings

torch.manual_seed(0)
hidden_states = torch.randn(200, 4).double()

# %% [markdown]
# ## 1. Pencil
#
# The numerators are $1 \cdot 1/2$ and $3 \cdot 3/4$, which make $(2/11, 9/11)$. A softmax would
# give $(1/4, 3/4)$. Add a large constant, and both sigmoids are 1, so we get the softmax. Subtract
# a large one, and $\sigma(z) \approx e^z$, so we get the softmax of $2z$, which is $(1/10, 9/10)$.
#
# ## 2. Mixing too early
#
# The mixture weights sum to 1, so $\sum_k \pi_k (W c_k + b) = W \big( \sum_k \pi_k c_k \big) + b$.
# That is one softmax, of one vector of width $D$.

# %%
head = build_head(HeadSettings(components=3), vocab_size=50, width=4, normalize=False).double()
c, log_pi = head.compute_components(hidden_states)  # [N, K, D] and [N, K]
mixed_vectors = (log_pi.exp()[:, :, None] * c).sum(dim=1)  # [N, D]
early_rank = matrix_rank((mixed_vectors @ head.weight.T).log_softmax(dim=1))
late_rank = matrix_rank(head(hidden_states))
note(f"Mixed early, the rank is {early_rank}. Mixed late, it is {late_rank}.")
assert early_rank == 5 < late_rank

# %% [markdown]
# However the vector was made, it has four entries. The normalizer adds one to the rank, and a bias
# would add another.
#
# ## 3. A false rank

# %%
log_probs = (hidden_states.float() @ head.weight.float().T).log_softmax(dim=1)
assert matrix_rank(log_probs) == 5
assert matrix_rank(log_probs.double()) == 50

# %% [markdown]
# `matrix_rank` counts the singular values above a tolerance that depends on the dtype. Rounding
# errors are in effect random, and so of full rank. Once they are labelled float64, they pass for
# signal.
#
# ## 4. Reach
#
# The second layer attends to three earlier outputs of the first, and the oldest of those attended
# to three embeddings before that. So the reach is $L \cdot M = 6$ tokens.

# %%
settings = WordLMSettings(cell="transformer-xl", width=16, layers=2, memory=3)
model = WordLanguageModel(settings, vocab_size=20).eval()


def compute_last_hidden_state(token_ids):
    states = None
    for token_id in token_ids:
        output = model(token_id.view(1, 1), states)
        states = output.states
    return output.hidden


token_ids = torch.arange(10)
original = compute_last_hidden_state(token_ids)
for distance in range(1, 10):
    changed_ids = token_ids.clone()
    changed_ids[-1 - distance] = 19
    has_effect = not torch.equal(compute_last_hidden_state(changed_ids), original)
    assert has_effect == (distance <= 6)

# %% [markdown]
# ## 5. Open
#
# Yes, for consistency: having chosen one word for a term, choose it again. The cache will repeat a
# mistake just as faithfully. Chapter 21 builds one.
