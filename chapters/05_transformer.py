# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The Transformer
#
# **If attention does the real work, do we need the recurrence at all?**
#
# We do not. Here we build the network of chapter 1 from nothing but linear layers, and check each
# piece. Then we load the weights of the bundled German-English model into it, and it translates. By
# the end you can
#
# - derive scaled dot-product and multi-head attention, with the shape of every tensor;
# - say what each mask hides, and why the model needs a positional encoding;
# - assemble the encoder and the decoder, and count their parameters;
# - explain the trade between pre-LN and post-LN;
# - read *Attention Is All You Need* (Vaswani et al. 2017, from here on "the paper"), and the Marian
#   model in Hugging Face's transformers.
#
# You need chapters 1 and 4. The toy run takes under a minute, and the `laptop` run about fifteen.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core import Translator
from nmt_core.course import Chapter, diagrams, plots, table
from nmt_core.data.tokenizer import BOS, EOS, PAD
from nmt_core.layers import positions
from nmt_core.models.transformer import Transformer as LibraryTransformer
from nmt_core.settings.models import TransformerSettings

chapter = Chapter("05_transformer", SCALE)
DEFAULT = {"encoder_layers": 2, "decoder_layers": 1, "positions": "rotary", "dropout": 0.0}
FULL = {"preset": "wmt14-base", "encoder_layers": 9, "decoder_layers": 3, "dropout": 0.1}
corpus_name, settings = chapter.plan(
    toy=("toy", DEFAULT | {"steps": 120, "width": 48, "subword_type": "bpe", "valid_every": 120}),
    laptop=("multi30k", DEFAULT | {"minutes": 0.75, "width": 96, "valid_every": 10_000}),
    full=("wmt14-en-de", DEFAULT | FULL | {"minutes": 120}),
    runs=9,
)
corpus = chapter.corpus(corpus_name, "de", "en")

# %% [markdown]
# ## From recurrence to self-attention
#
# In *Sie macht die alte Tür auf*, "she opens the old door", the verb has two halves, *macht* and
# *auf*. Alone, *macht* means "makes". In an RNN, news of one half reaches the other only by
# surviving every update of the hidden state between them, and each update must wait for the one
# before. Yet the decoder of chapter 4 could reach any source word in one step. So let the words of
# a sentence reach *each other* that way: every position attends to all positions of the same
# sequence, all at once. This is **self-attention**.

# %% tags=["hide-input"]
WORDS = ["Sie", "macht", "die", "alte", "Tür", "auf"]
figure, panels = plots.create_figure(2, height=1.9)
for axes, title in zip(panels, ("recurrence", "self-attention"), strict=True):
    axes.set_xticks(range(len(WORDS)), WORDS)
    axes.set(title=title, yticks=[], xlim=(-0.5, 5.5), ylim=(-0.2, 1.2), frame_on=False)
    axes.plot([*range(6)] * 2, [0] * 6 + [1] * 6, "o", color=plots.GREY, zorder=3)
for i in range(6):
    panels[0].plot([i, i, min(i + 1, 5)], [0, 1, 1], color=plots.SKY)
    for j in range(6):
        panels[1].plot([i, j], [0, 1], color=plots.SKY, linewidth=0.7)
panels[0].plot([1, 1, 5], [0, 1, 1], color=plots.RED, linewidth=2.5)
panels[1].plot([1, 5], [0, 1], color=plots.RED, linewidth=2.5)
chapter.show(
    figure,
    "paths",
    "From 'macht' to 'auf' is a chain of updates in an RNN, and one step in self-attention.",
    alt="Two graphs over six words. In the first, each state links to the next. In the second, "
    "every input links directly to every output.",
)

# %% [markdown]
# The **Transformer** is an encoder-decoder made of such layers. Here is where we are going. Each
# stack turns token ids into one vector for each position, and every layer refines those vectors
# without changing their shape. As before, B is the batch size, S and T are the source and target
# lengths, and V is the vocabulary size. D is the width of the vectors, which the paper calls
# $d_\text{model}$.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_transformer(),
    "transformer",
    "Attention appears three times: in the encoder, in the decoder, and between them.",
    alt="The Transformer. Encoder layers have self-attention and a feed-forward network. Decoder "
    "layers have masked self-attention, cross-attention to the encoder's output, and a "
    "feed-forward network. A linear layer and a softmax follow.",
)

# %% [markdown]
# These hyperparameters describe the whole model. The defaults are those of the paper's base model,
# and the last two switches will be explained when we reach them.


# %%
@dataclass(frozen=True)
class Config:
    vocab_size: int = 37_000  # V
    d_model: int = 512  # D
    num_heads: int = 8  # H; h in the paper
    d_ff: int = 2048
    encoder_layers: int = 6  # N in the paper
    decoder_layers: int = 6
    dropout: float = 0.1
    rotary: bool = False  # the paper has sinusoidal positional encodings
    norm_first: bool = False  # the paper is post-LN


# %% [markdown]
# ## Scaled dot-product attention
#
# In chapter 4 one hidden state served as both key and value. Now each position's vector is
# projected three ways: into a query, what it is looking for; a key, what it can be found by; and a
# value, what it hands over when it is found. The query of *macht* might say "a separable particle",
# the key of *auf* "I am one", and its value "the sense is *open*".
#
# Stack the queries as the rows of a matrix $Q$, and likewise the keys in $K$ and the values in $V$.
# (In this section the letters K and V are these matrices, as in the paper.) Then all the queries
# are answered by two matrix products. This is **scaled dot-product attention**, the paper's
# equation 1, where $d_k$ is the size of a key:
#
# $$
# \operatorname{Attention}(Q, K, V) =
# \operatorname{softmax}\left(\frac{Q K^\top}{\sqrt{d_k}} + M\right) V
# $$
#
# Entry $(i, j)$ of $Q K^\top$ is the score of key $j$ for query $i$. The softmax runs along each
# row, and row $i$ of the result is that query's weighted mean of the values. We have added $M$, the
# **attention mask**, which is 0 where a query may attend to a key and $-\infty$ where it may not.
# Our code holds it as booleans, with True for "may attend".


# %%
def compute_attention(queries, keys, values, mask=None):
    """Return the output [..., T, d_k] and the weights [..., T, S] of T queries and S keys."""
    d_k = queries.size(-1)
    scores = queries @ keys.transpose(-2, -1) / math.sqrt(d_k)  # [..., T, S]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    weights = scores.softmax(dim=-1)
    return weights @ values, weights


torch.manual_seed(chapter.seed)
queries, keys, values = torch.randn(3, 100, 10, 64)  # each [B, S, d_k]
output, weights = compute_attention(queries, keys, values)
assert_close(output, nn.functional.scaled_dot_product_attention(queries, keys, values))

_, unscaled_weights = compute_attention(math.sqrt(64) * queries, keys, values)
print(f"largest of ten weights, with the scale: {weights.amax(dim=-1).mean():.2f}")
print(f"largest of ten weights, without it:     {unscaled_weights.amax(dim=-1).mean():.2f}")

# %% [markdown]
# This is the dot score of chapter 4, but for the $\sqrt{d_k}$, and the two printed numbers show why
# that is there. If the elements of a query and a key are independent, with mean 0 and variance 1,
# their dot product is a sum of $d_k$ terms and has variance $d_k$. With $d_k = 64$, scores of
# $\pm 8$ are ordinary. A softmax of such scores puts nearly all its weight on one arbitrary key
# before anything has been learned, and its gradient there is close to zero. Dividing by
# $\sqrt{d_k}$ brings the variance back to 1.
#
# ### The padding mask and the causal mask
#
# Two kinds of position must be hidden. The **padding mask** hides the padding of the source from
# every query, so that a translation does not depend on which other sentences are in the batch.
#
# The second kind arises from teacher forcing. The decoder gets the whole target at once, shifted
# right by one: from `<s> a dog runs` it must predict `a dog runs </s>`. The label of each position
# is the input of the next, so unrestricted self-attention would simply copy it. The loss would fall
# to zero, and the model would be helpless in search, where the next input does not exist yet. The
# **causal mask** lets position $t$ attend only to positions up to $t$. With it, one pass trains all
# T predictions in parallel, where an RNN needs T steps.


# %%
def make_src_mask(source):  # [B, S] -> [B, 1, 1, S], the same for every head and query
    return (source != PAD)[:, None, None, :]


def make_causal_mask(length):  # [T, T]: row t is True in columns 0 to t
    return torch.ones(length, length, dtype=torch.bool).tril()


zeros = torch.zeros(4, 1)  # equal scores, so that only the mask shapes the weights
print(compute_attention(zeros, zeros, zeros, make_causal_mask(4))[1])

# %% [markdown]
# The first position can attend only to itself, the second to two positions, and so on. The target
# needs no padding mask: its padding comes last, where the causal mask already hides it from every
# token, and the loss ignores those positions.
#
# Libraries disagree about what True means, and a mask with the wrong polarity raises no error. Ours
# is True on tokens, like `attention_mask` in transformers. PyTorch's `key_padding_mask` and
# fairseq's `encoder_padding_mask` are True on *padding*, so `padding_mask = ~attention_mask`.
#
# ## Multi-head attention
#
# One weighted mean answers one question, but a word has several: where is my subject, where is my
# particle? A single softmax would have to blur the answers together. **Multi-head attention** runs
# H attentions side by side, each with its own projections to a smaller size, $d_k = D / H$. Each is
# an **attention head**. Their outputs are concatenated and mixed by one more matrix:
#
# $$
# \begin{aligned}
# \text{head}_i &= \operatorname{Attention}(X W_i^Q, \; Z W_i^K, \; Z W_i^V) \\
# \operatorname{MultiHead}(X, Z) &=
# \operatorname{Concat}(\text{head}_1, \dots, \text{head}_H) \, W^O
# \end{aligned}
# $$
#
# The rows of $X$ (`x`) are the positions that attend, and those of $Z$ (`key_value_states`) are the
# positions attended to. In self-attention $Z = X$. In **cross-attention**, also called
# encoder-decoder attention, $X$ comes from the decoder and $Z$ is the encoder's output: this is the
# attention of chapter 4. The paper writes MultiHead$(Q, K, V)$ with the *unprojected* inputs as
# arguments, so its $K$ and $V$ are both our $Z$.
#
# No code loops over the heads. The H matrices $W_i^Q$, each $D \times d_k$, stand side by side in
# one $D \times D$ layer, `q_proj`, and the split is a reshape. With $D = 8$ and $H = 2$, the first
# four columns of a projected vector belong to one head and the last four to the other. We then move
# the head dimension next to the batch dimension, where the matrix product treats it as more of the
# batch. So H heads cost about as much as one head of full width.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_multi_head_attention(),
    "multi-head",
    "The split into heads and the concatenation are reshapes, and have no parameters.",
    alt="Inputs are projected to queries, keys and values, each split into three heads. Every "
    "head computes scores, a masked softmax and a weighted sum. The results are concatenated "
    "and projected.",
)


# %%
class MultiHeadAttention(nn.Module):
    def __init__(self, d_model, num_heads, rotary=False):
        super().__init__()
        self.num_heads, self.rotary = num_heads, rotary
        self.q_proj = nn.Linear(d_model, d_model)  # W^Q of all heads
        self.k_proj = nn.Linear(d_model, d_model)  # W^K
        self.v_proj = nn.Linear(d_model, d_model)  # W^V
        self.out_proj = nn.Linear(d_model, d_model)  # W^O

    def split_heads(self, x):  # [B, T, D] -> [B, T, H, d_k] -> [B, H, T, d_k]
        batch_size, length, d_model = x.shape
        d_k = d_model // self.num_heads
        return x.view(batch_size, length, self.num_heads, d_k).transpose(1, 2)

    def forward(self, x, mask=None, key_value_states=None):
        if key_value_states is None:  # self-attention
            key_value_states = x
        queries = self.split_heads(self.q_proj(x))  # [B, H, T, d_k]
        keys = self.split_heads(self.k_proj(key_value_states))  # [B, H, S, d_k]
        values = self.split_heads(self.v_proj(key_value_states))  # [B, H, S, d_k]
        if self.rotary:  # defined below, under "Rotary position embeddings"
            queries, keys = apply_rotary_emb(queries), apply_rotary_emb(keys)
        heads, weights = compute_attention(queries, keys, values, mask)  # [B, H, T, d_k]
        self.weights = weights.detach()  # [B, H, T, S], kept for plots
        concatenated = heads.transpose(1, 2).reshape(x.shape)  # [B, T, D]
        return self.out_proj(concatenated)


# %% [markdown]
# PyTorch has the same module, with the three input projections stacked in one matrix. We check ours
# against it as cross-attention, on a batch with padding.

# %%
attention = MultiHeadAttention(d_model=16, num_heads=4)
torch_attention = nn.MultiheadAttention(16, 4, batch_first=True)
projections = attention.q_proj, attention.k_proj, attention.v_proj
torch_attention.in_proj_weight.data = torch.cat([layer.weight.data for layer in projections])
torch_attention.in_proj_bias.data = torch.cat([layer.bias.data for layer in projections])
torch_attention.out_proj.load_state_dict(attention.out_proj.state_dict())

source = torch.tensor([[5, 6, 7, 8, EOS], [9, 10, EOS, PAD, PAD]])
x, z = torch.randn(2, 3, 16), torch.randn(2, 5, 16)  # T = 3, S = 5
expected, _ = torch_attention(x, z, z, key_padding_mask=source == PAD)  # the opposite polarity
assert_close(attention(x, make_src_mask(source), key_value_states=z), expected)

# %% [markdown]
# ## Positional encoding
#
# Something has been lost with the recurrence. A weighted mean does not care in which order its
# terms come, so if we shuffle the words, each gets just the output that it got before. To this
# layer, "dog bites man" is "man bites dog".

# %%
x, permutation = torch.randn(1, 6, 16), torch.randperm(6)
assert_close(attention(x[:, permutation]), attention(x)[:, permutation])

# %% [markdown]
# The remedy is a **positional encoding**: a vector for each position $p$, which is added to the
# token's embedding. The paper's **sinusoidal positional encoding** consists of $D/2$ pairs of a
# sine and a cosine, each pair with its own frequency $\theta_i$:
#
# $$
# \operatorname{PE}(p, 2i) = \sin(p \, \theta_i) \qquad
# \operatorname{PE}(p, 2i + 1) = \cos(p \, \theta_i) \qquad
# \theta_i = 10000^{-2i/D}
# $$
#
# Each pair is like the hand of a clock. With $D = 4$ there are two hands, one advancing by 1 radian
# for each position and one by 0.01. The fast one tells neighbours apart, and the slow one tells the
# start of a long sentence from its end. Moving on by $k$ positions turns each hand by a fixed
# angle, which is a linear map. So a projection can learn to ask for "the position before mine", as
# you will in exercise 2.
#
# We put all the sines first and then all the cosines, as the library and Marian do. The order of
# the columns makes no difference to a model that is trained with it. One can also drop the formula
# and learn a vector for each position, a **learned positional embedding**.


# %%
def compute_angles(length, width):  # [length, width / 2]: p · θ_i
    frequencies = 10000 ** -(torch.arange(0, width, 2) / width)
    return torch.arange(length)[:, None] * frequencies


def compute_positional_encoding(length, d_model):  # [length, D]
    angles = compute_angles(length, d_model)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


assert_close(compute_positional_encoding(24, 32), positions.compute_sinusoids(24, 32).float())

# %% [markdown]
# ### Rotary position embeddings (RoPE)
#
# Grammar cares less where a word is than how far it is from another. A
# **relative positional encoding** therefore adds nothing to the embeddings, and changes
# self-attention instead. Shaw et al. learn a vector $a_{n-m}$ for each distance, and let the query
# at position $m$ score the key at $n$ by $q^\top (k + a_{n-m})$.
#
# **Rotary position embeddings** (RoPE) get a similar effect with no parameters, and the bundled
# model uses them. Take the columns of each head's query and key in pairs, and rotate pair $i$ by
# the angle $p \, \theta_i$, now with $d_k$ in place of $D$:
#
# $$
# \begin{pmatrix} q'_{2i} \\ q'_{2i+1} \end{pmatrix} =
# \begin{pmatrix} \cos p\theta_i & -\sin p\theta_i \\ \sin p\theta_i & \cos p\theta_i \end{pmatrix}
# \begin{pmatrix} q_{2i} \\ q_{2i+1} \end{pmatrix}
# $$
#
# A dot product is unchanged when both vectors are rotated alike. So after the query has been turned
# by $m \theta_i$ and the key by $n \theta_i$, their score depends on the positions only through
# $n - m$. Values are not rotated, and neither is anything in cross-attention, where a distance
# between two languages would mean little.


# %%
def apply_rotary_emb(x):  # [..., T, d_k]
    angles = compute_angles(x.size(-2), x.size(-1))  # [T, d_k / 2]
    cos, sin = angles.cos(), angles.sin()
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


query, key = torch.randn(2, 1, 32).repeat(1, 24, 1)  # one query and one key, each at 24 positions
assert_close(apply_rotary_emb(query), positions.apply_rotary_emb(query))
scores = apply_rotary_emb(query) @ apply_rotary_emb(key).T
assert_close(scores[:-5, :-5], scores[5:, 5:], atol=1e-4, rtol=0)  # move both on by five

# %% tags=["hide-input"]
figure, (left, right) = plots.create_figure(2, height=3.0)
left.imshow(compute_positional_encoding(24, 32), cmap="PuOr", aspect="auto")
left.set(title="sinusoidal encoding", xlabel="column: sines, then cosines", ylabel="position")
right.imshow(scores, cmap="PuOr")
right.set(title="rotary scores", xlabel="position of the key", ylabel="position of the query")
chapter.show(
    figure,
    "positions",
    "Sinusoids give each position its own row. Rotary scores are constant along each diagonal.",
    alt="Left, a heat map whose columns oscillate ever more slowly down the positions. Right, a "
    "heat map of attention scores made of diagonal stripes.",
)

# %% [markdown]
# ## The feed-forward network, residual connections and layer normalization
#
# Attention moves information between positions, but once the weights are set it only averages. To
# compute something from what it has gathered, each position then passes, on its own, through a
# **position-wise feed-forward network** (FFN). That is the paper's equation 2: two linear layers
# with a ReLU, $\max(0, \cdot)$, between them, and an inner size $d_\text{ff}$ that is usually two
# to four times D.
#
# $$
# \operatorname{FFN}(x) = \max(0, \, x W_1 + b_1) \, W_2 + b_2
# $$
#
# An attention or a feed-forward network is called a **sublayer**, $f$. No sublayer replaces its
# input. It computes a correction that is added, $x + f(x)$, and this is a **residual connection**.
# Its derivative is the identity plus that of $f$, so the gradient has a direct path through any
# depth, as it had along the LSTM's cell state. The running sum, to which every sublayer adds, is
# known as the **residual stream**.
#
# A sum of many corrections can drift in scale. **Layer normalization** (LayerNorm, LN) shifts and
# scales each position's vector to mean 0 and variance 1, and then applies a learned gain $\gamma$
# and bias $\beta$:
#
# $$
# \operatorname{LN}(x) = \gamma \odot \frac{x - \mu}{\sqrt{\sigma^2 + \epsilon}} + \beta
# $$
#
# The mean $\mu$ and the variance $\sigma^2$ are taken over the D elements of that one vector, and
# $\epsilon$ prevents division by zero. So $(1, 3)$ and $(10, 30)$ both become $(-1, 1)$. Unlike
# batch normalization it involves no other position or sentence, so padding cannot disturb it.
#
# There are two places to put it. The paper normalizes after the addition, in the box that its
# figure labels "Add & Norm". That is **post-LN**. Many later models normalize the sublayer's input
# instead, and once more at the top of the stack. That is **pre-LN** (`norm_first`). We build both,
# and compare them below.
#
# $$
# \text{post-LN: } x \leftarrow \operatorname{LN}(x + \operatorname{dropout}(f(x))) \qquad
# \text{pre-LN: } x \leftarrow x + \operatorname{dropout}(f(\operatorname{LN}(x)))
# $$
#
# Dropout zeroes random elements during training, and does nothing afterwards. Chapter 8 explains
# why that helps.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_transformer_block(),
    "block",
    "Post-LN puts every LayerNorm on the residual path. Pre-LN leaves that path clear.",
    alt="Two encoder layers. In post-LN, a LayerNorm follows each residual sum. In pre-LN, it "
    "precedes each sublayer, on the branch.",
)


# %%
class FeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.fc1 = nn.Linear(d_model, d_ff)  # W_1, b_1
        self.fc2 = nn.Linear(d_ff, d_model)  # W_2, b_2

    def forward(self, x):  # [B, T, D] -> [B, T, d_ff] -> [B, T, D]
        return self.fc2(torch.relu(self.fc1(x)))


class LayerNorm(nn.Module):
    def __init__(self, d_model, eps=1e-5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(d_model))  # gamma
        self.bias = nn.Parameter(torch.zeros(d_model))  # beta
        self.eps = eps

    def forward(self, x):  # [..., D]
        mean = x.mean(dim=-1, keepdim=True)
        variance = x.var(dim=-1, keepdim=True, correction=0)
        return self.weight * (x - mean) / torch.sqrt(variance + self.eps) + self.bias


class SublayerConnection(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm_first = config.norm_first
        self.norm = LayerNorm(config.d_model)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x, sublayer, *args):
        if self.norm_first:
            return x + self.dropout(sublayer(self.norm(x), *args))  # pre-LN
        return self.norm(x + self.dropout(sublayer(x, *args)))  # post-LN


assert_close(LayerNorm(16)(x), nn.LayerNorm(16)(x))

# %% [markdown]
# ## The encoder and decoder layers
#
# We now have all the parts. An encoder layer has two sublayers: self-attention over the source, and
# the feed-forward network. A decoder layer has three. Masked self-attention gathers what has been
# generated so far, cross-attention looks up what is to be translated next, and the feed-forward
# network combines the two. The three uses of attention differ only in their arguments:
#
# | Use | Queries from | Keys and values from | Mask | Weights |
# |---|---|---|---|---|
# | encoder self-attention | source | source | padding | [B, H, S, S] |
# | decoder self-attention | target | target | causal | [B, H, T, T] |
# | cross-attention | target | encoder's output | padding | [B, H, T, S] |


# %%
class EncoderLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.self_attention = MultiHeadAttention(config.d_model, config.num_heads, config.rotary)
        self.feed_forward = FeedForward(config.d_model, config.d_ff)
        self.self_attn_residual = SublayerConnection(config)
        self.ffn_residual = SublayerConnection(config)

    def forward(self, x, src_mask):  # [B, S, D] -> [B, S, D]
        x = self.self_attn_residual(x, self.self_attention, src_mask)
        return self.ffn_residual(x, self.feed_forward)


class DecoderLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.self_attention = MultiHeadAttention(config.d_model, config.num_heads, config.rotary)
        self.cross_attention = MultiHeadAttention(config.d_model, config.num_heads)
        self.feed_forward = FeedForward(config.d_model, config.d_ff)
        self.self_attn_residual = SublayerConnection(config)
        self.cross_attn_residual = SublayerConnection(config)
        self.ffn_residual = SublayerConnection(config)

    def forward(self, x, causal_mask, encoder_output, src_mask):  # [B, T, D] -> [B, T, D]
        x = self.self_attn_residual(x, self.self_attention, causal_mask)
        x = self.cross_attn_residual(x, self.cross_attention, src_mask, encoder_output)
        return self.ffn_residual(x, self.feed_forward)


# %% [markdown]
# ## The whole model, with tied embeddings
#
# It remains to get from ids to vectors and back. Source and target share a vocabulary, so one
# embedding matrix $E$, of shape [V, D], serves both. It serves as the output layer too: the logit
# of a token is the dot product of its embedding with the decoder's output $h_t$. This sharing is
# **weight tying**.
#
# $$
# x_p = \sqrt D \, E[\text{token}_p] + \operatorname{PE}(p) \qquad
# \text{logits}_t = E \, h_t + b
# $$
#
# Tying explains the $\sqrt D$. For the first logits to be moderate, the elements of $E$ must start
# small, at about $1 / \sqrt D$. At the input they would then be drowned by the sinusoids, which lie
# between $-1$ and 1, so we scale them up. The bias $b$ is not learned. It is zero in the paper, and
# the library sets it to $-30$ for tokens that occur in no training target, so that they are never
# generated.


# %%
class Transformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)  # E
        nn.init.normal_(self.embed_tokens.weight, std=config.d_model**-0.5)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        # A post-LN layer already ends in a LayerNorm.
        self.encoder_norm = LayerNorm(config.d_model) if config.norm_first else nn.Identity()
        self.decoder_norm = LayerNorm(config.d_model) if config.norm_first else nn.Identity()
        self.register_buffer("logits_bias", torch.zeros(config.vocab_size))  # b

    def embed_ids(self, token_ids):  # [B, T] -> [B, T, D]
        x = math.sqrt(self.config.d_model) * self.embed_tokens(token_ids)
        if not self.config.rotary:
            x = x + compute_positional_encoding(token_ids.size(1), self.config.d_model)
        return self.dropout(x)

    def encode(self, source, src_mask):  # [B, S] -> [B, S, D]
        x = self.embed_ids(source)
        for layer in self.encoder:
            x = layer(x, src_mask)
        return self.encoder_norm(x)

    def decode(self, decoder_input_ids, encoder_output, src_mask):  # [B, T] -> [B, T, D]
        x = self.embed_ids(decoder_input_ids)
        causal_mask = make_causal_mask(x.size(1))
        for layer in self.decoder:
            x = layer(x, causal_mask, encoder_output, src_mask)
        return self.decoder_norm(x)

    def forward(self, source, decoder_input_ids):  # [B, S], [B, T] -> logits [B, T, V]
        src_mask = make_src_mask(source)
        hidden = self.decode(decoder_input_ids, self.encode(source, src_mask), src_mask)
        return hidden @ self.embed_tokens.weight.T + self.logits_bias


# %% [markdown]
# That is a complete Transformer. We test the masks first, since a mistake there is silent. Changing
# the fourth target token must leave the three predictions before it alone, and more source padding
# must change nothing.

# %%
config = Config(vocab_size=50, d_model=32, num_heads=4, d_ff=64)
model = Transformer(config).eval()
decoder_input_ids = torch.tensor([[BOS, 11, 12, 13, 14], [BOS, 15, 16, 17, 18]])
logits = model(source, decoder_input_ids)

edited_ids = decoder_input_ids.clone()
edited_ids[:, 3] = 40
largest_change = (model(source, edited_ids) - logits).abs().amax(dim=(0, 2))  # [T]
assert (largest_change > 1e-5).tolist() == [False, False, False, True, True]

padded_source = nn.functional.pad(source, (0, 3), value=PAD)
assert_close(model(padded_source, decoder_input_ids), logits, atol=1e-4, rtol=0)

# %% [markdown]
# ### Loading trained weights
#
# A model's `state_dict` maps the names of its parameters to tensors. Our names are the library's,
# with two exceptions: it computes keys and values in one layer, `kv_proj`, which we cut in half,
# and it lists the tied matrix under three names. `load_state_dict` fails if any tensor is missing,
# left over or of the wrong shape.
#
# We compare logits twice. First comes the paper's architecture, with random weights. Then comes the
# bundled model, which is pre-LN and rotary, on real sentences of different lengths.


# %%
def convert_state_dict(library_model):
    state_dict = {
        "embed_tokens.weight": library_model.head.weight,
        "logits_bias": library_model.head.bias,
    }
    for name, tensor in library_model.state_dict().items():
        if "kv_proj" in name:
            key_half, value_half = tensor.chunk(2)
            state_dict[name.replace("kv_proj", "k_proj")] = key_half
            state_dict[name.replace("kv_proj", "v_proj")] = value_half
        elif name.startswith(("encoder", "decoder")):
            state_dict[name] = tensor
    return state_dict


def assert_same_logits(model, library_model, source, decoder_input_ids):
    hidden = library_model(source, decoder_input_ids)
    expected = hidden @ library_model.head.weight.T + library_model.head.bias
    assert_close(model(source, decoder_input_ids), expected, atol=1e-4, rtol=1e-4)


paper_settings = TransformerSettings(32, 6, 6, feed_forward=64, heads=4, norm_position="post")
library_model = LibraryTransformer(paper_settings, vocab_size=50).eval()
model.load_state_dict(convert_state_dict(library_model))
assert_same_logits(model, library_model, source, decoder_input_ids)

# %%
bundled = Translator.load("de-en", device="cpu")
tokenizer, bundled_settings = bundled.tokenizer, bundled.model.settings
bundled_config = Config(
    vocab_size=len(tokenizer),
    d_model=bundled_settings.width,
    num_heads=bundled_settings.heads,
    d_ff=bundled_settings.feed_forward,
    encoder_layers=bundled_settings.encoder_layers,
    decoder_layers=bundled_settings.decoder_layers,
    rotary=True,
    norm_first=True,
)
model = Transformer(bundled_config).eval()
model.load_state_dict(convert_state_dict(bundled.model))


def pad_batch(id_lists):
    tensors = [torch.tensor(ids) for ids in id_lists]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD)


GERMAN = ["Meine Schwester macht heute die alte Tür auf.", "Wo ist der Bahnhof?"]
ENGLISH = ["My sister is opening the old door today.", "Where is the station?"]
source = pad_batch([*ids, EOS] for ids in tokenizer.encode(GERMAN))
decoder_input_ids = pad_batch([BOS, *ids] for ids in tokenizer.encode(ENGLISH))
assert_same_logits(model, bundled.model, source, decoder_input_ids)

output_ids = [BOS]  # greedy search, as in chapter 1
while output_ids[-1] != EOS and len(output_ids) < 30:
    logits = model(source[:1], torch.tensor([output_ids]))
    output_ids.append(logits[0, -1].argmax().item())
print(bundled_config, tokenizer.decode(output_ids), sep="\n")
assert tokenizer.decode(output_ids) == bundled(GERMAN[0], beam=1)

# %% [markdown]
# That translation came from the code on this page, and from nothing else but the weights and the
# tokenizer. The library adds speed and options: a fused attention kernel, which computes equation 1
# in one operation, the variants below, and a cache for search, which chapter 6 builds.
#
# ### Counting parameters
#
# An attention sublayer has four $D \times D$ matrices, and a feed-forward network two of
# $D \times d_\text{ff}$. An encoder layer has one attention and a decoder layer two. With $N$
# layers in each stack, and leaving out the biases and LayerNorms, the model has
#
# $$
# N (4 D^2 + 2 D d_\text{ff}) + N (8 D^2 + 2 D d_\text{ff}) + V D
# $$
#
# parameters. Neither the number of heads nor the length of a sentence appears.

# %%
rows = []
for name, config, reported in [
    ("base", Config(), "65M"),
    ("big", Config(d_model=1024, num_heads=16, d_ff=4096), "213M"),
]:
    with torch.device("meta"):  # shapes without memory
        count = sum(parameter.numel() for parameter in Transformer(config).parameters())
    d = config.d_model
    formula = 6 * (12 * d * d + 4 * d * config.d_ff) + config.vocab_size * d
    assert 0 < count - formula < 0.002 * count
    rows.append({"model": name, "formula": f"{formula:,}", "ours": f"{count:,}", "paper": reported})
table(rows, "Parameters with 37,000 subwords. The last column is reported by Vaswani et al.")

# %% [markdown]
# Both are within about 3% of the paper, which gives its vocabulary size only roughly.
#
# ## Look inside: what attention heads learn
#
# Our attention keeps its last weights. We take those of every head in the encoder, for the sentence
# that we just translated, and draw the three that are most marked in some way.

# %% tags=["hide-input"]
tokens = tokenizer.convert_ids_to_tokens(source[0].tolist())
weights = torch.stack([layer.self_attention.weights[0] for layer in model.encoder])
verb_index, particle_index = tokens.index("▁macht"), tokens.index("▁auf")
pattern_strengths = {  # each [layers, H]
    "previous token": weights.diagonal(-1, 2, 3).mean(2),
    "next token": weights.diagonal(1, 2, 3).mean(2),
    "verb to particle": weights[:, :, verb_index, particle_index],
}
figure, panels = plots.create_figure(3, height=3.6)
for axes, (pattern, strengths) in zip(panels, pattern_strengths.items(), strict=True):
    layer_index, head_index = divmod(int(strengths.argmax()), strengths.size(1))
    plots.plot_heatmap(axes, tokens, tokens, weights[layer_index, head_index])
    axes.set(title=f"{pattern}\nlayer {layer_index + 1}, head {head_index + 1}", xlabel="key")
    axes.label_outer()
panels[0].set(ylabel="query")
chapter.show(
    figure,
    "heads",
    "Heads divide the work. Darker is more weight.",
    alt="Three heat maps of self-attention. One is dark just below the diagonal, one just above "
    "it, and in the third the row of 'macht' is dark at 'Tür' and 'auf'.",
)

# %% [markdown]
# Two heads lean towards what an RNN has built in: to hear from a neighbour. In the third, *macht*
# attends far ahead, to *Tür* and *auf*. Many rows rest on the end-of-sentence token, perhaps
# because a softmax must put its weight somewhere even when the head has nothing to add. We chose
# these three as the clearest, and most heads are much harder to interpret.
#
# ## Experiment: pre-LN, post-LN and warm-up
#
# Does it matter where the LayerNorm goes? We take untrained models of growing depth, and measure
# the gradient of the last feed-forward matrix on one batch of random tokens.


# %%
def compute_last_grad_norm(depth, norm_first):
    torch.manual_seed(chapter.seed)
    config = Config(vocab_size=500, d_model=64, num_heads=4, d_ff=256, norm_first=norm_first)
    model = Transformer(replace(config, encoder_layers=1, decoder_layers=depth)).eval()
    source, decoder_input_ids, labels = torch.randint(4, 500, (3, 8, 12))
    logits = model(source, decoder_input_ids)
    nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    return model.decoder[-1].feed_forward.fc2.weight.grad.norm().item()


DEPTHS = [1, 2, 4, 8, 16, 32]
grad_norms = {
    "pre-LN": [compute_last_grad_norm(depth, norm_first=True) for depth in DEPTHS],
    "post-LN": [compute_last_grad_norm(depth, norm_first=False) for depth in DEPTHS],
}
assert grad_norms["pre-LN"][-1] < grad_norms["post-LN"][-1] / 1.5

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.6, width=5)
for label, norms in grad_norms.items():
    axes.plot(DEPTHS, norms, marker="o", markersize=4, label=label)
plots.set_log_ticks(axes, DEPTHS)
axes.set(xlabel="decoder layers", ylabel="last matrix's gradient norm", ylim=0)
axes.legend()
chapter.show(
    figure,
    "gradients",
    "Computed here: the last layer's gradient shrinks faster with depth under pre-LN.",
    alt="Gradient norm against depth. Both lines fall, and that of pre-LN falls much further.",
)

# %% [markdown]
# With pre-LN the last layer adds its correction to the sum of all the others, so the deeper the
# model, the less any one layer can change the output. With post-LN the sum is scaled back after
# every sublayer, and the last layers keep much more of their effect. Early in training, a large
# update of them can throw the model into a state from which it does not recover. The usual remedy
# is **learning-rate warm-up**: start the learning rate near zero, and raise it over the first
# updates. The paper raises it linearly for $w = 4000$ steps, and then lets it decay:
#
# $$
# \text{lr} = D^{-1/2} \min\left(\text{step}^{-1/2}, \; \text{step} \cdot w^{-3/2}\right)
# $$
#
# **Predict before you read on.** We train both kinds with six layers in each stack, with and
# without a linear warm-up, using Adam as the paper did. Which of the four will fail?

# %%
deep_settings = {"encoder_layers": 6, "decoder_layers": 6, "optimiser": "adamw", "dropout": 0.0}
deep_settings |= chapter.choose(
    toy={"steps": 120, "width": 32, "batch_tokens": 256, "learning_rate": 0.01},
    laptop={"steps": 400, "width": 64, "learning_rate": 0.005},
    full={"steps": 8000, "width": 512, "learning_rate": 0.001},
)
deep_settings["valid_every"] = deep_settings["steps"]
runs = {}
for norm_position in ("pre", "post"):
    for label, warmup in [("warm-up", deep_settings["steps"] // 2), ("none", 0)]:
        runs[f"{norm_position}-LN, {label}"] = chapter.train(
            corpus, norm_position=norm_position, warmup=warmup, **deep_settings
        )
final_losses = {label: run.log()[-1]["loss"] for label, run in runs.items()}
assert max(final_losses, key=final_losses.get) == "post-LN, none"

# %% tags=["hide-input"]
curves = {
    label: [(entry["step"], entry["loss"]) for entry in run.log()] for label, run in runs.items()
}
if chapter.scale != "toy":
    chapter.evaluate("warm-up", runs, corpus, "valid", curve=curves)

figure, panels = plots.create_figure(2, height=3.0)
recorded_curves = {label: row["curve"] for label, row in chapter.recorded_rows("warm-up").items()}
for axes, panel_curves in zip(panels, (curves, recorded_curves), strict=True):
    for label, points in panel_curves.items():
        color = plots.BLUE if label.startswith("pre") else plots.ORANGE
        axes.plot(*np.transpose(points), "--" if "none" in label else "-", c=color, label=label)
    axes.set(xlabel="updates", ylabel="training loss")
panels[0].set(title=f"{corpus_name}, computed here")
panels[1].set(title="Multi30k, recorded")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
chapter.show(
    figure,
    "warm-up",
    "Without warm-up post-LN stalls, while pre-LN goes on learning.",
    alt="Four training curves on toy data and four on Multi30k. In both panels the curve of "
    "post-LN without warm-up flattens early, far above the others.",
)
chapter.show_recorded_scores("warm-up")

# %% [markdown]
# Post-LN without warm-up learns next to nothing, and on some seeds even the toy run's short warm-up
# is too little for it. But look at the other rows of the recorded table. *With* warm-up, post-LN is
# the best of the four, about 4 BLEU above pre-LN. Chapter 7's recorded run finds a gap of the same
# size in the same direction. These are our only two comparisons on real text, and both favour the
# paper's choice. Each is a short run with one seed, and with one learning rate for both kinds, so
# neither settles what a tuned or a long run would do.
#
# The library's default is nevertheless pre-LN, because it degrades where post-LN fails outright.
# That is a choice of safety, and our evidence does not show it to be the better model. If you can
# afford a second run, try `--norm-position post`.
#
# ## Scale up: later variants
#
# Much else has been tried since the paper. **RMSNorm** is LayerNorm without the mean and the bias.
# **GELU** is a ReLU with a rounded corner, in which $\Phi$ is the standard normal distribution
# function. **SwiGLU** gives the feed-forward network a gate, with a third matrix:
#
# $$
# \begin{aligned}
# \operatorname{RMSNorm}(x) &= \gamma \odot x \big/ \sqrt{\operatorname{mean}(x^2) + \epsilon} \\
# \operatorname{GELU}(x) &= x \, \Phi(x) \\
# \operatorname{SwiGLU}(x) &= \big(x W_1 \odot \operatorname{sigmoid}(x W_1) \odot x W_3\big) \, W_2
# \end{aligned}
# $$
#
# And the stacks need not be equally deep. The encoder runs once for a sentence, but the decoder
# once for every token, so a deep encoder with a shallow decoder translates faster.
#
# Each of these is a setting. We start from the library's default for this budget, which is rotary
# and has two encoder layers and one decoder layer, and change one thing at a time. On toy data such
# a comparison shows only which variant starts fastest, so it runs at the larger scales alone. A
# variant that learns more from each update may still lose if its updates are slower, so the
# recorded run gave each the same *time*: 45 seconds on Multi30k, with two seeds.

# %%
VARIANTS = {
    "default": {},
    "sinusoidal": {"positions": "sinusoidal", "position_scale": 1.0},
    "learnt": {"positions": "learnt"},
    "relative": {"positions": "relative"},
    "RMSNorm": {"norm": "rms"},
    "GELU": {"activation": "gelu"},
    "SwiGLU": {"activation": "swiglu"},
    "deep decoder": {
        "encoder_layers": settings["decoder_layers"],
        "decoder_layers": settings["encoder_layers"],
    },
}
for seed in chapter.choose(toy=[], laptop=[1, 2], full=[1]):
    runs = {
        label: chapter.train(corpus, seed=seed, **settings | overrides)
        for label, overrides in VARIANTS.items()
    }
    chapter.evaluate(f"variants, seed {seed}", runs, corpus, "valid")

# %% tags=["hide-input"]
rows_by_seed = [chapter.recorded_rows(f"variants, seed {seed}") for seed in (1, 2)]
bleu = np.array([[rows[label]["bleu"] for rows in rows_by_seed] for label in VARIANTS])
seed_std = math.sqrt(bleu.var(axis=1, ddof=1).mean())  # pooled over the eight variants
# The difference of two means of two seeds has the standard error seed_std.
margin = 2.31 * seed_std  # Student's t for 95%, with 8 degrees of freedom

figure, axes = plots.create_figure(height=3.0)
axes.axvspan(bleu[0].mean() - margin, bleu[0].mean() + margin, color=plots.ORANGE, alpha=0.25, lw=0)
axes.plot(bleu, list(VARIANTS), "o", color=plots.SKY, markersize=4)
axes.plot(bleu.mean(axis=1), list(VARIANTS), "|", color=plots.BLUE, markersize=14, mew=2)
axes.set(xlabel="validation BLEU: each seed, and their mean", ylim=(len(VARIANTS) - 0.5, -0.5))
chapter.show(
    figure,
    "variants",
    f"Recorded: most variants cannot be told from the default. The band, ±{margin:.1f} BLEU, is "
    f"a 95% margin for a difference of means, from these runs' seed deviation of {seed_std:.2f}.",
    alt="Validation BLEU of eight variants, two seeds each. Every mean but that of learned "
    "positional embeddings lies inside a band around the default.",
)
chapter.show_recorded_scores("variants, seed 1", "parameters", "steps")

# %% [markdown]
# Only learned positional embeddings fall outside the band, and narrowly, which is weak evidence
# when seven variants are compared. The two relative encodings lead the two absolute ones on both
# seeds. That is a hint and no more, since the sinusoids' own seeds are 1.6 BLEU apart. The
# normalization and the activation change nothing that we can measure, and moving a layer from the
# encoder to the decoder gains nothing.
#
# ```bash
# python chapters/05_transformer.py --scale laptop
# python chapters/05_transformer.py --scale full --dry-run
# nmt train --data multi30k --minutes 5 --positions relative --activation swiglu --out my-variant
# ```
#
# The second line prints the plan and the cost for a GPU, which we have not run.
#
# ## Limits
#
# These are small models in a hurry, all with the default's learning rate. Variants that pay in
# models a thousand times larger may show nothing here, and the reverse.
#
# Nor has the Transformer beaten the RNN here. On two cores and short captions, Luong's model of
# chapter 4 does about as well in a similar time. The Transformer won because it keeps a GPU busy,
# and so can be made far larger. That parallelism belongs to training: in search, the decoder still
# generates one token at a time.
#
# Self-attention compares every token with every other, so a layer's scores cost $S^2 D$ operations,
# beside a multiple of $S D^2$ for its linear layers. For a sentence, S is far below D and the
# scores are a small part of the work. For a whole document they dominate.
#
# ## A map to the paper and to Marian in transformers
#
# You have now built all of the paper's section 3. Its section 4 is the argument about path length
# and cost with which we began and ended. Section 5 is the training recipe: chapter 7 covers Adam
# and the schedule, and chapter 8 dropout and label smoothing. The beam search of its section 6 is
# our next chapter. Until then, this is enough to follow its other terms:
#
# | In the paper | Meaning |
# |---|---|
# | sequence transduction | any sequence-to-sequence task |
# | compatibility function | the score of a key for a query |
# | convolutional layer | mixes $k$ adjacent positions, so linking distant words takes many layers |
# | word-piece | a subword, as in chapter 2 |
# | development set | the validation set, there newstest2013; the test set is newstest2014 |
# | PPL | perplexity, for each subword |
# | $\beta_1$, $\beta_2$ | how slowly Adam forgets past gradients, and their squares |
# | $P_{drop}$ | the probability that dropout zeroes an element |
# | $\epsilon_{ls}$ | label smoothing: the part of the target that is spread over the vocabulary |
# | checkpoint averaging | taking the mean of the parameters saved at several times in one run |
# | ensemble | several models that translate together, by averaging their predictions |
# | FLOPs | floating-point operations, its measure of the cost of training |
# | constituency parsing | a second task, whose target is the syntax tree of the source |
#
# Marian is the architecture of the OPUS-MT translation models. Its file in transformers,
# `models/marian/modeling_marian.py`, is our model, post-LN and sinusoidal. Each trained model
# brings its sizes in a `MarianConfig`, and the factor $\sqrt D$ applies only if that sets
# `scale_embedding`. These names are those of version 5.27.
#
# | Here | In the paper | In `modeling_marian.py` |
# |---|---|---|
# | `Transformer` | figure 1 | `MarianMTModel`, around `MarianModel` |
# | `encode`, `decode` | the two stacks, 3.1 | `MarianEncoder`, `MarianDecoder` |
# | `EncoderLayer`, `DecoderLayer` | 3.1 | `MarianEncoderLayer`, `MarianDecoderLayer` |
# | `compute_attention` | equation 1 | `eager_attention_forward` |
# | `MultiHeadAttention` | 3.2.2 | `MarianAttention` |
# | `q_proj`, `k_proj`, `v_proj`, `out_proj` | $W^Q$, $W^K$, $W^V$, $W^O$ | the same |
# | `d_model`, `num_heads` | $d_\text{model}$, $h$ | `embed_dim`, `num_heads` |
# | `d_k` | $d_k$ and $d_v$ | `head_dim` |
# | `self_attention`, `cross_attention` | 3.2.3 | `self_attn`, `encoder_attn` |
# | `feed_forward.fc1`, `.fc2` | equation 2 | `fc1`, `fc2` |
# | `self_attn_residual.norm` | Add & Norm | `self_attn_layer_norm` |
# | `cross_attn_residual.norm` | Add & Norm | `encoder_attn_layer_norm` |
# | `ffn_residual.norm` | Add & Norm | `final_layer_norm`, in every layer |
# | `embed_tokens`, $\sqrt D$ | 3.4 | `shared` and `embed_tokens`, `embed_scale` |
# | `compute_positional_encoding` | PE, 3.5 | `MarianSinusoidalPositionalEmbedding` |
# | $E$ as the output layer, `logits_bias` | pre-softmax linear | `lm_head`, `final_logits_bias` |
# | `source`, `src_mask` | inputs | `input_ids`, `attention_mask` |
# | `decoder_input_ids` | outputs (shifted right) | the same, made by `shift_tokens_right` |
# | `x`, `encoder_output` | the encoder's output is $z$ | `hidden_states`, `encoder_hidden_states` |
# | `make_src_mask` | | `create_bidirectional_mask` |
# | `make_causal_mask` | 3.2.3 | `create_causal_mask` |
#
# A few things there will still be new. The residual connections are written out in each layer's
# `forward`, around a variable `residual`. The `attention_mask` that you pass in is 1 on tokens, but
# by the time it reaches `eager_attention_forward` it has become our $M$, and is added to the
# scores. `attention_interface` chooses between that function and fused kernels that compute the
# same thing. The decoder's first input is `decoder_start_token_id`, in place of our BOS, and a
# label of $-100$ marks padding for the loss to ignore. Inside `MarianDecoder`, `attention_mask` is
# the *target's* padding mask, which is merged with the causal mask, and the source's is
# `encoder_attention_mask`. Every line that mentions `cache`, formerly `past_key_values`, is the KV
# cache of chapter 6.
#
# A few more are options. `attention_dropout` acts on the attention weights and `activation_dropout`
# inside the feed-forward network, whose `activation_fn` need not be a ReLU. `layerdrop` skips whole
# layers at random during training. `GradientCheckpointingLayer` can save memory by recomputing a
# layer in the backward pass, and the `clamp` in the encoder layer guards against overflow in 16-bit
# arithmetic. You can skip the decorators, the methods that resize embeddings, and
# `MarianForCausalLM`, which is the decoder alone as a language model.
#
# PyTorch's own `nn.Transformer` is the two stacks alone, without embeddings, positional encoding or
# output layer. Its switch for pre-LN is `norm_first`, and fairseq's is `normalize_before`.
#
# ## Summary
#
# - Self-attention lets every position attend to every other in one step. With a causal mask, all
#   target positions train in parallel.
# - Multi-head attention is scaled dot-product attention on H slices of the projected vectors.
# - Attention is blind to order, so a positional encoding is added to the embeddings or applied to
#   queries and keys.
# - A layer is attention and a feed-forward network, each with a residual connection and a
#   LayerNorm.
# - Post-LN needs warm-up, and with it scored higher in our recorded runs. Pre-LN is harder to
#   break.
# - Compare variants at equal time, and against the variation between seeds. Most change little.
#
# ## Exercises
#
# 1. **Pencil.** A model has $D = 256$, $d_\text{ff} = 1024$, $V = 8000$ and three layers in each
#    stack. How many parameters are in its matrices? What fraction is the embedding matrix? What
#    changes with twice the heads?
# 2. **A head by hand.** From the sinusoidal encoding alone, choose queries and keys that make every
#    position attend to the one before it.
# 3. **No order.** With `positions="sinusoidal"` and `position_scale=0` a model gets no positional
#    encoding. Which German sentences can it no longer tell apart? Why can its English still come
#    out in order?
# 4. **Open.** Ablate each head of the bundled encoder in turn, by setting its output to zero, and
#    measure how much less likely some correct translations become. Do the heads that are easy to
#    interpret matter most?
#
# Worked answers are in the [solutions](solutions/05_transformer.py).
#
# ## Reading
#
# - Vaswani et al. (2017), [*Attention Is All You Need*](https://arxiv.org/abs/1706.03762). Read it
#   now, with the map above.
# - Xiong et al. (2020), [*On Layer Normalization in the Transformer
#   Architecture*](https://arxiv.org/abs/2002.04745). Why post-LN needs warm-up.
# - Shaw, Uszkoreit and Vaswani (2018), [*Self-Attention with Relative Position
#   Representations*](https://arxiv.org/abs/1803.02155). An embedding for each distance.
# - Su et al. (2021), [*RoFormer*](https://arxiv.org/abs/2104.09864). Rotary position embeddings.
# - Voita et al. (2019), [*Analyzing Multi-Head Self-Attention*](https://arxiv.org/abs/1905.09418).
#   A few heads do most of the work, and the rest can be pruned.
# - Kasai et al. (2021), [*Deep Encoder, Shallow Decoder*](https://arxiv.org/abs/2006.10369). Where
#   to put the layers for fast translation.
# - Narang et al. (2021), [*Do Transformer Modifications Transfer Across Implementations and
#   Applications?*](https://arxiv.org/abs/2102.11972) Many variants, compared in one code base.
