# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions 5: the Transformer
#
# These answer the exercises of [chapter 5](../05_transformer.py). All numbers on this page are
# computed here.

# %%
import math

import torch

from nmt_core import Translator
from nmt_core.course import Chapter, table
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.layers.attention import compute_attention_weights
from nmt_core.layers.positions import compute_sinusoids
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings

chapter = Chapter("05_transformer")

# %% [markdown]
# ## 1. Pencil
#
# The layers hold $3 (12 D^2 + 4 D d_\text{ff}) = 5{,}505{,}024$ parameters and the embedding matrix
# $2{,}048{,}000$, which is 27% of the whole. More heads only cut the same matrices into more
# slices, so the count does not change.

# %%
for num_heads in (4, 8):
    model = Transformer(TransformerSettings(256, 3, 3, feed_forward=1024, heads=num_heads), 8000)
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    assert sum(matrix.numel() for matrix in matrices) == 5_505_024 + 2_048_000

# %% [markdown]
# ## 2. A head by hand
#
# A position's encoding has its largest dot product with itself. So let the key of position $p$ be
# its own encoding, and the query that of $p - 1$, made large so that the softmax is sharp. A real
# head has only the matrix $W^Q$ to make its query with, but that is enough, because going back one
# position rotates each pair by a fixed angle:
#
# $$
# \begin{aligned}
# \sin((p - 1)\theta) &= \sin p\theta \cos\theta - \cos p\theta \sin\theta \\
# \cos((p - 1)\theta) &= \sin p\theta \sin\theta + \cos p\theta \cos\theta
# \end{aligned}
# $$

# %%
encoding = compute_sinusoids(12, 32)  # [S, D]
sin, cos = encoding[1].chunk(2)  # of the angles of one step
shift_matrix = torch.cat(
    [torch.cat([cos.diag(), sin.diag()], dim=1), torch.cat([-sin.diag(), cos.diag()], dim=1)]
)
weights = compute_attention_weights(100 * encoding @ shift_matrix, encoding, None)
assert weights.diagonal(-1).min() > 0.99

# %% [markdown]
# ## 3. No order
#
# Both answers hold for any weights, so we need no training. Permuting the source permutes the
# encoder's output, and cross-attention ignores the order of its keys. So all sentences with the
# same tokens get the same translation: *Das Kind sieht das Pferd* and *Das Pferd sieht das Kind*.

# %%
torch.manual_seed(chapter.seed)
settings = TransformerSettings(32, 2, 2, positions="sinusoidal", position_scale=0.0)
model = Transformer(settings, vocab_size=20).eval()
source, permuted_source = torch.tensor([[5, 6, 7, EOS]]), torch.tensor([[7, 6, 5, EOS]])
prefix, permuted_prefix = torch.tensor([[BOS, 8, 9, 10]]), torch.tensor([[BOS, 9, 8, 10]])

last_state = model(source, prefix)[0, -1]
torch.testing.assert_close(model(permuted_source, prefix)[0, -1], last_state)
assert (model(source, permuted_prefix)[0, -1] - last_state).abs().max() > 1e-3

# %% [markdown]
# The decoder has no positional encoding either, yet the last line shows that it is sensitive to
# order. The causal mask gives each position a different set of tokens to attend to, so the first
# layer's outputs reveal who came before whom, and the second layer can use that. Even one layer
# knows the last token and the set of earlier ones, which often tells it what is due.
#
# ## 4. Open
#
# A start: a head has no effect once its columns of $W^O$ are zero.

# %%
PAIRS = [
    ("Meine Schwester macht die Tür auf.", "My sister opens the door."),
    ("Der Hund hat den Mann gebissen.", "The dog bit the man."),
    ("Ich rufe dich morgen an.", "I'll call you tomorrow."),
    ("Sie weiß, dass er das Buch nicht gelesen hat.", "She knows that he hasn't read the book."),
]
translator = Translator.load("de-en", device="cpu")


def compute_log_likelihood():
    return sum(entry.log_prob for entry in translator.score(*zip(*PAIRS, strict=True)))


baseline, rows = compute_log_likelihood(), []
for layer_number, layer in enumerate(translator.model.encoder, start=1):
    row = {"layer": layer_number}
    head_columns = layer.self_attention.out_proj.weight.data.chunk(layer.self_attention.heads, 1)
    for head_number, columns in enumerate(head_columns, start=1):
        original_columns = columns.clone()
        columns.zero_()
        row[f"head {head_number}"] = f"{compute_log_likelihood() - baseline:+.1f}"
        columns.copy_(original_columns)
    rows.append(row)
table(rows, "Change in the log-likelihood of four translations when one head is ablated.")
assert math.isclose(compute_log_likelihood(), baseline)

# %% [markdown]
# No head is missed much, not even those that we drew, for others cover for it. Four sentences are
# only a hint: Voita et al. (2019) do this properly, and prune most of an encoder's heads.
