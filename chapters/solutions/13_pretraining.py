# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 13: pre-training
#
# These answer the exercises of [chapter 13](../13_pretraining.py).

# %%
import torch

from nmt_core.data.tokenizer import BOS, EOS, MASK
from nmt_core.models.registry import build_model
from nmt_core.settings.models import APTSettings, MaskedLMSettings, TransformerSettings

torch.manual_seed(0)
input_ids = torch.tensor([[10, 11, 12, EOS], [10, 15, 12, EOS]])  # they differ at position 1

# %% [markdown]
# ## 1. Pencil
#
# Every dot product is 0, and $\sigma(0) = 1/2$. There are $k + 1$ terms, so the loss is
# $6 \ln 2 = 4.16$.
#
# ## 2. A leak

# %%
bert = build_model(MaskedLMSettings(width=16), vocab_size=20).eval()
first_state, second_state = bert.extract_features(input_ids)[:, 1]
assert not torch.allclose(first_state, second_state)

masked_ids = input_ids.clone()
masked_ids[:, 1] = MASK
first_state, second_state = bert.extract_features(masked_ids)[:, 1]
torch.testing.assert_close(first_state, second_state)

# %% [markdown]
# Shown the answer, a trained model gives it most of its probability, so distilling it would teach
# little but the reference over again. When its teacher is a masked model, the library makes seven
# passes, each of which masks every seventh token.
#
# ## 3. Silent adapters

# %%
apt = build_model(APTSettings(width=16, fused=2), vocab_size=20).eval()
transformer = build_model(TransformerSettings(width=16), vocab_size=20).eval()
assert not transformer.load_state_dict(apt.state_dict(), strict=False).missing_keys
decoder_input_ids = torch.tensor([[BOS, 13], [BOS, 14]])
expected = transformer(input_ids, decoder_input_ids)
torch.testing.assert_close(apt(input_ids, decoder_input_ids), expected)

# %% [markdown]
# Each adapter's last layer starts at zero, so $C = 0$, and nothing is added until training finds it
# useful.
#
# ## 4. Shallow fusion
#
# The second token wins when $\ln 0.4 + \lambda \ln 0.4 > \ln 0.6 + \lambda \ln 0.1$, which is when
# $\lambda > \ln 1.5 / \ln 4 = 0.29$. The language model has not seen the source, so a large
# $\lambda$ trades adequacy for fluency.
#
# ## 5. Open
#
# In training it would see the whole target, and pass each next token to the decoder. The loss would
# be excellent. At test time the later tokens do not exist yet, and the decoder has learnt nothing
# but to copy them. A causal model has no such leak, which is why shallow and deep fusion use one.
