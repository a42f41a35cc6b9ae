# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 4: attention
#
# These answer the exercises of [chapter 4](../04_attention.py). All numbers on this page are
# computed here, on the synthetic toy corpus.

# %%
import numpy as np
import torch
from torch.testing import assert_close

from nmt_core.course import Chapter
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.models.luong import Luong
from nmt_core.settings.models import LuongSettings

chapter = Chapter("04_attention")
corpus = chapter.corpus("toy", "de", "en")
settings = {"steps": 150, "width": 64, "subword_type": "bpe", "valid_every": 150}
luong = chapter.train(corpus, preset="luong", **settings)  # the chapter's run, from the cache
sources = [german for german, _ in corpus.test]

# %% [markdown]
# ## 1. Pencil
#
# Doubling the scores squares 4, 2 and 8, so the weights are 16/84, 4/84 and 64/84. As the query
# grows, all the weight goes to the best key. The derivative of a weight with respect to its own
# score is $\alpha_j (1 - \alpha_j)$, which is 0 at both extremes, so the gradient vanishes. This is
# why the Transformer scales its dot products down.

# %%
encoder_states = torch.tensor([[1.0, 0], [0, 1], [1, 1]])  # [S, D]
query = 2 * torch.tensor([4.0, 2.0]).log()
assert_close((encoder_states @ query).softmax(dim=0), torch.tensor([16.0, 4, 64]) / 84)

# %% [markdown]
# ## 2. A famous slip
#
# Split $w$ in two, and the score is $w_s^\top s + w_h^\top h_j$. The first term is the same for
# every $j$, so it cancels between the softmax's numerator and denominator. The decoder would attend
# to the same words at every step: a fixed context again.


# %%
def compute_linear_concat_weights(query):
    w = torch.tensor([0.3, -1.2, 0.7, 0.4])
    scores = torch.stack([w @ torch.cat([query, h]) for h in encoder_states])
    return scores.softmax(dim=0)


assert_close(
    compute_linear_concat_weights(torch.tensor([5.0, 0])),
    compute_linear_concat_weights(torch.tensor([-1.0, 3])),
)

# %% [markdown]
# ## 3. Uniform attention
#
# With keys of zero, every score is zero, and the context vector is the plain mean of the encoder's
# hidden states.

# %%
uniform = luong.translator()
torch.nn.init.zeros_(uniform.model.attend.key.weight)
rows = chapter.evaluate("uniform", {"luong": luong, "uniform": uniform}, corpus)
chapter.show_scores(rows)
assert rows["uniform"]["bleu"] < rows["luong"]["bleu"] / 2

# %% [markdown]
# A model that can look things up does not trouble to remember them. For a fair test of what
# attention adds, train with uniform weights from the start.
#
# ## 4. Input feeding
#
# We change the attention weights by scaling the keys, and compare the decoder's last hidden state
# before and after.


# %%
@torch.no_grad()
def compute_last_state(model):
    state = model.start(torch.tensor([[5, 6, 7, EOS]]))
    steps = model.unroll_decoder(state, torch.tensor([[BOS, 8, 9, 10]]))
    return steps[-1].hidden_states[-1]


torch.manual_seed(chapter.seed)
for input_feeding in (True, False):
    model = Luong(LuongSettings(width=16, input_feeding=input_feeding), vocab_size=20).eval()
    original_state = compute_last_state(model)
    model.attend.key.weight.data *= 1000
    has_changed = not torch.equal(compute_last_state(model), original_state)
    assert has_changed == input_feeding

# %% [markdown]
# Without input feeding, the decoder's RNN needs only its initial state and the target tokens. In
# training those are known, so it could run in one fused call, and attention for all steps would be
# one matrix product. Take the RNN away as well, and you have nearly invented the Transformer.
#
# ## 5. Open
#
# That sum is called a source token's coverage. A start: force the model through translations that
# lack their last clause, and count the source tokens with a coverage below 0.1.

# %%
translator = luong.translator()
long_pairs = [(german, english) for german, english in corpus.test if " because " in english]


def compute_uncovered_fraction(german, english):
    coverage = translator.attention(german, english).weights[0, 0].sum(axis=0)  # [S]
    return np.mean(coverage < 0.1)


complete = np.mean([compute_uncovered_fraction(de, en) for de, en in long_pairs])
truncated = np.mean(
    [compute_uncovered_fraction(de, en.split(" because ")[0] + ".") for de, en in long_pairs]
)
print(f"uncovered source tokens: {complete:.0%} if complete, {truncated:.0%} if truncated")
assert truncated > complete

# %% [markdown]
# Wu et al. (2016), *Google's Neural Machine Translation System*, add such a coverage penalty to the
# score in beam search.
