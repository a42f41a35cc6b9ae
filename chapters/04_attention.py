# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Attention
#
# **Why can one vector not carry a sentence, and what should take its place?**
#
# This chapter opens the box, starting with the networks that came before the Transformer. We build
# the first neural translator, watch it fail on long sentences, and repair it with one idea. That
# idea outlived the networks for which it was invented. By the end you can
#
# - write the Elman RNN, the LSTM and the GRU from their equations;
# - explain why gradients vanish or explode over a long sequence, and what helps in each case;
# - build an encoder-decoder, without attention and with Bahdanau's or Luong's;
# - read a matrix of attention weights, and say how far it can be trusted as a word alignment.
#
# You need chapters 1 and 3. The toy run takes under a minute, and the `laptop` run under twenty.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
from collections import defaultdict

import torch
from torch import nn
from torch.testing import assert_close

from nmt_core import by_length
from nmt_core.course import Chapter, diagrams, plots, steppers, table
from nmt_core.data.tokenizer import BOS, EOS, PAD
from nmt_core.data.toy import corpus as toy
from nmt_core.evaluation.analysis import alignment_error_rate
from nmt_core.layers import recurrent
from nmt_core.models.bahdanau import Bahdanau
from nmt_core.models.fixed_context import FixedContext
from nmt_core.models.luong import Luong
from nmt_core.settings.models import BahdanauSettings, FixedContextSettings, LuongSettings

chapter = Chapter("04_attention", SCALE)
TOY = {"steps": 150, "width": 64, "subword_type": "bpe", "valid_every": 150}
corpus_name, settings = chapter.plan(
    toy=("toy", TOY),
    laptop=("multi30k", {"minutes": 5}),
    full=(
        "wmt14-en-de",
        {"steps": 100_000, "width": 1024, "encoder_layers": 4, "decoder_layers": 4},
    ),
    runs=6,
    preset="luong",
)
corpus = chapter.corpus(corpus_name, "de", "en")

# %% [markdown]
# ## Before neural networks: word alignment and IBM Model 1
#
# Until about 2015 the best systems did **statistical machine translation** (SMT), with a chain of
# separate programs. One found which words of each training pair correspond, the **word alignment**.
# The next cut out pairs of phrases that agreed with those links, and counted them. A language model
# counted which runs of words are common in the target language, and a search then tried to cover a
# new sentence with known phrases, in a likely order.
#
# The first link of that chain is worth ten lines, because we will compete with it. **IBM Model 1**
# is a table $p(y \mid x)$ of how likely source word $x$ is to be translated as $y$. If we knew the
# alignment, we could count the table. If we knew the table, we could say how likely each link is.
# **Expectation-maximization** (EM) breaks the circle, as it did for subwords in
# [chapter 2](02_text_to_tokens.py): start with a uniform table, and alternate. The E-step divides
# each target word $y$ among the source words $x_j$ of its pair, by the posterior probability
# $\gamma$ of each link. The M-step sums these fractional counts over the corpus and normalizes
# them:
#
# $$
# \gamma(x_j, y) = \frac{p(y \mid x_j)}{\sum_k p(y \mid x_k)} \qquad
# p(y \mid x) \leftarrow \frac{\operatorname{count}(x, y)}{\sum_{y'} \operatorname{count}(x, y')}
# $$


# %%
def split_words(sentence):
    return [word.strip(",.").lower() for word in sentence.split()]


def train_ibm_model_1(pairs, iteration_count=5):
    probs = defaultdict(lambda: 1.0)  # probs[x, y] is p(y | x)
    for _ in range(iteration_count):
        counts, totals = defaultdict(float), defaultdict(float)
        for source, target in pairs:  # E-step
            source_words = split_words(source)
            for y in split_words(target):
                normalizer = sum(probs[x, y] for x in source_words)
                for x in source_words:
                    posterior = probs[x, y] / normalizer
                    counts[x, y] += posterior
                    totals[x] += posterior
        probs = defaultdict(float, {(x, y): counts[x, y] / totals[x] for x, y in counts})  # M-step
    return probs


toy_corpus = chapter.corpus("toy", "de", "en")
lexicon = train_ibm_model_1(toy_corpus.train)

# %% tags=["hide-input"]
rows = []
for german in ("lampe", "dem", "hat"):
    probability, english = max((p, y) for (x, y), p in lexicon.items() if x == german)
    rows.append({"German": german, "English": english, "probability": f"{probability:.2f}"})
table(rows, "The most probable translation of three words, computed here on the toy corpus.")

# %% [markdown]
# It finds the lamp, and is at a loss with *hat*, which only helps to form the past tense. Each part
# of the pipeline had such blind spots, and none could learn from the mistakes of the next. The
# neural proposal was to replace them all with one network, trained on the cross-entropy of
# chapter 1. That network must accept a sentence of any length, so we start there.
#
# ## Recurrent neural networks
#
# A **recurrent neural network** (RNN) takes one token at a time. It keeps a vector that sums up the
# tokens so far, the **hidden state** $h_t$, and updates it with the same function at every
# position. That function is called the cell. Its input $x_t$ is the token's **embedding**, a
# learned vector that we look up by the token's id. The simplest cell is that of the **Elman RNN**:
#
# $$
# h_t = \tanh(W x_t + U h_{t-1} + b), \qquad h_0 = 0
# $$
#
# The matrix $W$ (`input_proj`) brings in the new token, $U$ (`hidden_proj`) carries the past
# forward, and $b$ is a bias. The number of parameters does not depend on the length of the
# sentence. In shapes, B is the batch size, I the input size, and D the size of the hidden state.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_elman_cell(),
    "elman",
    "The Elman cell rewrites the whole hidden state at every step.",
    alt="The previous hidden state and the input each pass a linear layer. Their sum passes tanh.",
)


@torch.no_grad()
def copy_parameters(*module_pairs):
    """Copy the parameters of the second module of each pair into the first, in order."""
    for destination, origin in module_pairs:
        parameters = list(origin.parameters())
        if isinstance(origin, nn.RNNCellBase | nn.RNNBase):
            weight_ih, weight_hh, bias_ih, bias_hh = parameters
            parameters = [weight_ih, bias_ih, weight_hh, bias_hh]
        for parameter, value in zip(destination.parameters(), parameters, strict=True):
            parameter.copy_(value)


# %%
class ElmanCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.input_proj = nn.Linear(input_size, hidden_size)  # W
        self.hidden_proj = nn.Linear(hidden_size, hidden_size)  # U

    def forward(self, x, h):  # [B, I], [B, D] -> [B, D]
        return torch.tanh(self.input_proj(x) + self.hidden_proj(h))


torch.manual_seed(chapter.seed)
x, h = torch.randn(2, 3), torch.randn(2, 4)  # B = 2, I = 3, D = 4
cell, torch_cell = ElmanCell(3, 4), nn.RNNCell(3, 4)
copy_parameters((cell, torch_cell))
assert_close(cell(x, h), torch_cell(x, h))

# %% [markdown]
# We check everything that we build in this way: `copy_parameters` gives our module the weights of a
# reference implementation, and the two outputs must agree. Like PyTorch, we give both linear layers
# a bias, so $b$ is their sum.
#
# ### Backpropagation through time and vanishing gradients
#
# Write out the loop over a sentence of thirty tokens, and an RNN is a feed-forward network with
# thirty layers that share their parameters. Backpropagation on this unrolled network is called
# **backpropagation through time** (BPTT). It needs no special code, since `loss.backward()` follows
# the loop in reverse. But look at what reaches an early position $k$ from a later one, $t$. By the
# chain rule it is a product with one factor for each step between them:
#
# $$
# \frac{\partial h_t}{\partial h_k} = \prod_{i=k+1}^{t} \frac{\partial h_i}{\partial h_{i-1}},
# \qquad \frac{\partial h_i}{\partial h_{i-1}} = \operatorname{diag}(1 - h_i^2) \, U
# $$
#
# Here $1 - h_i^2$ is the derivative of tanh, and is at most 1. Suppose that the hidden state is a
# single number. If each factor is 0.5, twenty steps leave a millionth of the gradient. This is the
# **vanishing gradient**: the loss at the end of a sentence says almost nothing about its start, so
# the network cannot learn that a verb depends on a distant subject. If each factor is 1.5, twenty
# steps multiply the gradient by more than 3,000. This is the **exploding gradient**, and one such
# update can undo hours of training.
#
# Explosion has a blunt cure, **gradient clipping**. Treat the gradients of all parameters as one
# vector $g$. If its norm exceeds a threshold $\tau$ (`max_norm`), shorten it and keep its
# direction:
#
# $$
# g \leftarrow g \cdot \min\left(1, \frac{\tau}{\lVert g \rVert}\right)
# $$


# %%
def clip_gradients(gradients, max_norm):
    grad_norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    return [gradient * min(1.0, max_norm / grad_norm) for gradient in gradients]


(100 * cell(x, h).sum()).backward()
clipped = clip_gradients([parameter.grad for parameter in cell.parameters()], max_norm=1.0)
nn.utils.clip_grad_norm_(cell.parameters(), max_norm=1.0)  # in place
assert_close(clipped, [parameter.grad for parameter in cell.parameters()])

# %% [markdown]
# The library clips every update, at `--clip 1.0` by default. Rescaling cannot cure a vanishing
# gradient, though. The signal from distant tokens is small compared with that from near ones, and
# both would be scaled alike. For that we need another cell.
#
# ### Long short-term memory (LSTM)
#
# The Elman cell forgets because it rewrites its whole state at every step. Suppose that we kept the
# state by default, and only added to it. The **long short-term memory** (LSTM) has a second vector
# for this purpose, the **cell state** $c_t$. What enters and leaves it is controlled by gates. A
# **gate** is a vector of numbers between 0 and 1, made by the sigmoid
# $\sigma(a) = 1 / (1 + e^{-a})$, that multiplies another vector element by element, which we write
# $\odot$. With the biases left out:
#
# $$
# \begin{aligned}
# i &= \sigma(W_i x_t + U_i h_{t-1}) & f &= \sigma(W_f x_t + U_f h_{t-1}) \\
# g &= \tanh(W_g x_t + U_g h_{t-1}) & o &= \sigma(W_o x_t + U_o h_{t-1}) \\
# c_t &= f \odot c_{t-1} + i \odot g & h_t &= o \odot \tanh(c_t)
# \end{aligned}
# $$
#
# The candidate $g$ is what an Elman cell would have computed. The input gate $i$ decides how much
# of it to store, the forget gate $f$ how much of the old cell state to keep, and the output gate
# $o$ how much to show to the rest of the network. Say that one element of $c$ holds 2, for "the
# subject is plural". While adjectives go by, $f = 1$ and $i = 0$, and it stays at 2. At a new,
# singular subject, $f = 0$, $i = 1$ and $g = -1$ replace it with $-1$. Nobody assigns these roles:
# the gates are learned with everything else.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_lstm_cell(),
    "lstm",
    "Along the top, the cell state meets one product and one sum, and no matrix or tanh.",
    alt="An LSTM cell. The forget gate scales the cell state, the input gate scales a candidate "
    "that is added to it, and the output gate scales its tanh to give the hidden state.",
)


# %%
class LSTMCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.input_proj = nn.Linear(input_size, 4 * hidden_size)  # W_i, W_f, W_g, W_o, stacked
        self.hidden_proj = nn.Linear(hidden_size, 4 * hidden_size)  # U_i, U_f, U_g, U_o

    def forward(self, x, state):
        h, c = state  # each [B, D]
        i, f, g, o = (self.input_proj(x) + self.hidden_proj(h)).chunk(4, dim=1)  # each [B, D]
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, c


c = torch.randn(2, 4)
cell, torch_cell, library_cell = LSTMCell(3, 4), nn.LSTMCell(3, 4), recurrent.LSTMCell(3, 4)
copy_parameters((cell, torch_cell))
library_cell.load_state_dict(torch_cell.state_dict())
assert_close(cell(x, (h, c)), torch_cell(x, (h, c)))
# The library keeps h and c in one tensor [B, 2D].
assert_close(torch.cat(cell(x, (h, c)), dim=1), library_cell(x, torch.cat([h, c], dim=1)))

# %% [markdown]
# Along the cell state, the factor for one step of BPTT is just $f$. The network can hold that near
# 1 for as long as it needs to remember. Let us measure it. We run untrained cells over 50 random
# inputs, and take the gradient of the last hidden state with respect to each input.


# %%
def compute_input_gradient_norms(cell, length=50, batch_size=16, width=64):
    inputs = torch.randn(length, batch_size, width, requires_grad=True)
    h = c = torch.zeros(batch_size, width)
    for x in inputs:
        if isinstance(cell, LSTMCell):
            h, c = cell(x, (h, c))
        else:
            h = cell(x, h)
    h.sum().backward()  # BPTT
    norms = inputs.grad.double().norm(dim=(1, 2)).flip(0)  # by distance from the last position
    return norms / norms[0]


cells = {
    "Elman": ElmanCell(64, 64),
    "Elman, U × 6": ElmanCell(64, 64),
    "LSTM, f ≈ 0.5": LSTMCell(64, 64),
    "LSTM, f ≈ 0.95": LSTMCell(64, 64),
}
with torch.no_grad():
    cells["Elman, U × 6"].hidden_proj.weight *= 6
    cells["LSTM, f ≈ 0.95"].input_proj.bias[64:128] += 3  # the forget gate: σ(3) = 0.95
gradient_norms = {label: compute_input_gradient_norms(cell) for label, cell in cells.items()}
assert gradient_norms["Elman"][-1] < 1e-6 and gradient_norms["Elman, U × 6"][-1] > 100
assert 0.01 < gradient_norms["LSTM, f ≈ 0.95"][-1] < 100

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=3.0)
for label, norms in gradient_norms.items():
    axes.plot(norms.log10(), label=label)
axes.set(xlabel="distance from the last position", ylabel="log₁₀ of the relative gradient norm")
figure.legend(loc="outside right center")
chapter.show(
    figure,
    "gradients",
    "Computed here: only the LSTM whose forget gate is near 1 keeps the gradient's scale.",
    alt="Four lines of log gradient norm against distance. One rises, two fall steadily, and that "
    "of the LSTM with a forget gate of 0.95 stays nearly level.",
)

# %% [markdown]
# The axis is logarithmic, so a straight line is exponential decay or growth. Notice that the LSTM
# with PyTorch's default initialization vanishes too, because its forget gates start near 0.5. An
# LSTM does not guarantee a long memory. It makes one easy to learn, by moving a single bias.
#
# ### The gated recurrent unit (GRU)
#
# The **gated recurrent unit** (GRU) gets the same effect with one state and two gates. The update
# gate $z$ does the work of both $f$ and $i$: what is not kept is replaced by the candidate $n$. The
# reset gate $r$ decides how much of the past goes into that candidate.
#
# $$
# \begin{aligned}
# r &= \sigma(W_r x_t + U_r h_{t-1}) & n &= \tanh(W_n x_t + r \odot U_n h_{t-1}) \\
# z &= \sigma(W_z x_t + U_z h_{t-1}) & h_t &= z \odot h_{t-1} + (1 - z) \odot n
# \end{aligned}
# $$
#
# This is PyTorch's form, which the library uses. Cho et al. apply $r$ before the product with
# $U_n$, and some papers swap $z$ and $1 - z$.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_gru_cell(),
    "gru",
    "The GRU interpolates between its previous hidden state and a candidate.",
    alt="A GRU cell. The update gate z scales the previous hidden state, and 1 minus z scales a "
    "candidate, which is computed from the input and the reset-gated previous state.",
)


# %%
class GRUCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.hidden_size = hidden_size
        self.input_proj = nn.Linear(input_size, 3 * hidden_size)  # W_r, W_z, W_n, stacked
        self.hidden_proj = nn.Linear(hidden_size, 3 * hidden_size)  # U_r, U_z, U_n

    def forward(self, x, h):  # [B, I], [B, D] -> [B, D]
        r_x, z_x, n_x = self.input_proj(x).chunk(3, dim=1)
        r_h, z_h, n_h = self.hidden_proj(h).chunk(3, dim=1)
        r, z = torch.sigmoid(r_x + r_h), torch.sigmoid(z_x + z_h)
        n = torch.tanh(n_x + r * n_h)
        return z * h + (1 - z) * n


cell, torch_cell = GRUCell(3, 4), nn.GRUCell(3, 4)
copy_parameters((cell, torch_cell))
assert_close(cell(x, h), torch_cell(x, h))

# %% [markdown]
# ## The encoder-decoder (seq2seq)
#
# Two RNNs make a translator, called an **encoder-decoder** or **sequence-to-sequence** (seq2seq)
# model. The **encoder** runs over the S source tokens, and its last hidden state $h_S$ becomes the
# **context vector** $c$. (The letter is traditional, and has nothing to do with the LSTM's cell
# state.) The **decoder** has a hidden state $s_t$ of its own. It updates that from $c$ and the
# embedding $e(y_{t-1})$ of the previous target token, and then predicts the next token.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_encoder_decoder(),
    "encoder-decoder",
    "Everything that the decoder learns about the source passes through one vector.",
    alt="An encoder RNN over 'ein Hund läuft' ends in a context vector, which feeds every step of "
    "a decoder RNN that predicts 'a dog runs'.",
)

# %% [markdown]
# In the model of Cho et al., with $[a; b]$ for concatenation:
#
# $$
# \begin{aligned}
# c &= \tanh(W_h h_S) & s_0 &= \tanh(W_0 c) \\
# s_t &= \operatorname{GRU}([e(y_{t-1}); c], s_{t-1}) &
# o_t &= \operatorname{maxout}(W_o [s_t; e(y_{t-1}); c])
# \end{aligned}
# $$
#
# $$
# p(y_t \mid y_{<t}, x) = \operatorname{softmax}(E \operatorname{LN}(o_t))
# $$
#
# Maxout is an activation function that keeps the larger of each pair of numbers. The last line
# turns the output $o_t$ into logits by its dot product with each row of the embedding matrix $E$.
# Reusing $E$ there, scaling the embeddings by $\sqrt D$, and the normalization LN are later habits
# that speed up a short run. Chapter 5 explains all three.
#
# The encoder is a loop around a cell. Sentences in a batch differ in length, so on padding we keep
# the hidden state as it is. The last column then holds each sentence's own $h_S$. `Seq2Seq` is the
# decoder's loop under teacher forcing, and will serve all three models of this chapter.


# %%
class RNNEncoder(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.cell = GRUCell(input_size, hidden_size)

    def forward(self, x, src_mask):  # x is [B, S, I]; src_mask [B, S] is False on padding
        h = x.new_zeros(len(x), self.cell.hidden_size)
        hidden_states = []
        for position in range(x.size(1)):
            h = torch.where(src_mask[:, position, None], self.cell(x[:, position], h), h)
            hidden_states.append(h)
        return torch.stack(hidden_states, dim=1)  # [B, S, D]


def maxout(x):  # [B, 2D] -> [B, D]
    return torch.maximum(*x.chunk(2, dim=1))


class FixedContextDecoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.context_proj = nn.Linear(width, width)  # W_h
        self.bridge = nn.Linear(width, width)  # W_0
        self.cell = GRUCell(2 * width, width)
        self.output_proj = nn.Linear(3 * width, 2 * width)  # W_o

    def init_state(self, encoder_states):
        context = self.context_proj(encoder_states[:, -1]).tanh()  # [B, D]
        return self.bridge(context).tanh(), context

    def forward(self, y, state, encoder_states, src_mask):  # y [B, D] is e(y_(t-1))
        s, context = state  # encoder_states is not used again
        s = self.cell(torch.cat([y, context], dim=1), s)
        output = maxout(self.output_proj(torch.cat([s, y, context], dim=1)))
        return output, (s, context)


class Seq2Seq(nn.Module):
    def __init__(self, encoder, decoder, vocab_size, width):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.embedding = nn.Embedding(vocab_size, width)  # E
        self.embed_scale = math.sqrt(width)
        self.norm = nn.LayerNorm(width)

    def forward(self, source, decoder_input_ids):  # [B, S], [B, T]
        src_mask = source != PAD
        encoder_states = self.encoder(self.embed_scale * self.embedding(source), src_mask)
        state, outputs = self.decoder.init_state(encoder_states), []
        for token_ids in decoder_input_ids.unbind(dim=1):  # teacher forcing
            y = self.embed_scale * self.embedding(token_ids)
            output, state = self.decoder(y, state, encoder_states, src_mask)
            outputs.append(output)
        return self.norm(torch.stack(outputs, dim=1)) @ self.embedding.weight.T  # logits [B, T, V]


# %% tags=["hide-input"]
SMALL_MODEL = {"width": 8, "encoder_layers": 1, "decoder_layers": 1, "cell": "gru"}


def assert_matches_library(model, library_model, **decoder_modules):
    """Copy `library_model` into `model`, and compare their log-probabilities on a padded batch.

    `decoder_modules` maps attributes of `model.decoder` to their counterparts in `library_model`.
    """
    encoder_cells = [module for module in model.encoder.modules() if isinstance(module, GRUCell)]
    copy_parameters(
        (model.embedding, library_model.source_embedding),
        (model.decoder.bridge, library_model.bridge),
        (model.decoder.cell, library_model.decoder.cells[0]),
        *zip(encoder_cells, library_model.encoder.layers[0].rnns, strict=True),
        *[(getattr(model.decoder, name), module) for name, module in decoder_modules.items()],
    )
    source = torch.tensor([[5, 6, 7, 8, EOS], [9, 10, EOS, PAD, PAD]])
    decoder_input_ids = torch.tensor([[BOS, 11, 12, 13], [BOS, 14, 15, 16]])
    expected = library_model.head(library_model.eval()(source, decoder_input_ids))
    assert_close(model(source, decoder_input_ids).log_softmax(dim=-1), expected)


# %%
model = Seq2Seq(RNNEncoder(8, 8), FixedContextDecoder(8), vocab_size=20, width=8)
library_model = FixedContext(FixedContextSettings(**SMALL_MODEL), vocab_size=20)
assert_matches_library(
    model, library_model, context_proj=library_model.context_proj, output_proj=library_model.maxout
)

# %% [markdown]
# With the same weights, ours and the library's give the same log-probabilities on a padded batch.
# So we can train the library's, which is faster, and know what is inside it.
#
# ## The fixed-length bottleneck

# %%
fixed_context = chapter.train(corpus, preset="rnn-fixed", **settings)
GERMAN = [
    "Der Mann sieht ein Buch.",
    "Die alte Frau zeigt dem Kind eine rote Tasche, während der Mann im Garten einen Ball findet.",
]
table([{"German": line, "fixed context": fixed_context.translator()(line)} for line in GERMAN])

# %% [markdown]
# The second sentence says that the old woman shows the child a red bag, while the man finds a ball
# in the garden. The model produces something of the right kind, but drops or invents much of the
# content. The context vector has the same size for five words as for fifty. And the first word must
# survive every later step of the encoder before the decoder hears of it. This is the
# **fixed-length bottleneck**.
#
# ## Attention: queries, scores and weights
#
# No person translates by reading a sentence once and then closing the book. So keep *all* the
# encoder's hidden states $h_1, \dots, h_S$ (`encoder_states`), and make a new context vector for
# every target position. The decoder's hidden state $s$ acts as a **query**: it describes what is
# needed next. Each $h_j$ gets a score for how well it matches. A softmax turns the scores into
# **attention weights** $\alpha_j$, which are positive and sum to 1, and the context vector is the
# weighted mean:
#
# $$
# \alpha_j = \frac{\exp \operatorname{score}(s, h_j)}{\sum_k \exp \operatorname{score}(s, h_k)}
# \qquad c = \sum_j \alpha_j h_j
# $$
#
# That is **attention**. To *pick* one source word would have no gradient, but a weighted mean has
# one, so the loss alone can teach the model where to attend. It also shortens the path of that
# gradient. Every source position is now one step from every target position, however long the
# sentence.
#
# The simplest score is the dot product. Say that the hidden states are $(1, 0)$, $(0, 1)$ and
# $(1, 1)$, and the query is $(\log 4, \log 2)$. The scores are $\log 4$, $\log 2$ and $\log 8$. The
# weights are 4/14, 2/14 and 8/14, and the context vector is $(12/14, 10/14)$. Padding must get no
# weight at all, so we set its score to $-\infty$ before the softmax. Here is the example, with a
# padding position that would swamp the others if it were not masked.


# %%
def compute_context(scores, encoder_states, src_mask):  # [B, S], [B, S, D], [B, S]
    weights = scores.masked_fill(~src_mask, -math.inf).softmax(dim=1)  # [B, S]
    context = (weights[:, :, None] * encoder_states).sum(dim=1)  # [B, D]
    return context, weights


def compute_dot_scores(query, keys):  # [B, D], [B, S, D] -> [B, S]
    return (query[:, None, :] * keys).sum(dim=2)


encoder_states = torch.tensor([[[1.0, 0], [0, 1], [1, 1], [99, 99]]])
src_mask = torch.tensor([[True, True, True, False]])
scores = compute_dot_scores(torch.tensor([[4.0, 2.0]]).log(), encoder_states)
context, weights = compute_context(scores, encoder_states, src_mask)
assert_close(weights, torch.tensor([[4.0, 2, 8, 0]]) / 14)
assert_close(context, torch.tensor([[12.0, 10]]) / 14)

# %% [markdown]
# The dot product requires that encoder and decoder describe things in the same coordinates. The
# other two common scores learn how to compare them:
#
# | Name | $\operatorname{score}(s, h)$ | From |
# |---|---|---|
# | dot | $s^\top h$ | Luong et al. (2015) |
# | general | $s^\top W h$ | Luong et al. (2015) |
# | additive, or concat | $v^\top \tanh(W s + U h)$ | Bahdanau et al. (2015) |
#
# The first two are called **multiplicative attention**. The third, **additive attention**, is a
# small network with one hidden layer and a learned output vector $v$. Each $h_j$ plays two parts in
# all of them. It is matched against the query, through $W h_j$ or $U h_j$, and in that part it is
# called a **key**. It is also what gets averaged, and there it is called a **value**. The
# Transformer will keep these three names.
#
# ### The bidirectional encoder
#
# If the decoder is to look up word $j$, then $h_j$ should describe that word in the light of the
# whole sentence. But an RNN at position $j$ has seen only what lies to the left, and German *die*
# may be singular or plural, depending on what follows. A **bidirectional encoder** runs a second
# RNN from right to left, and concatenates the two hidden states at each position:
#
# $$
# h_j = [\overrightarrow{h}_j; \overleftarrow{h}_j]
# $$
#
# We give each direction half the width. The decoder cannot do the same, because the tokens to its
# right have not been generated yet.


# %%
class BidirectionalEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.forward_rnn = RNNEncoder(width, width // 2)
        self.backward_rnn = RNNEncoder(width, width // 2)

    def forward(self, x, src_mask):  # [B, S, D], [B, S] -> [B, S, D]
        forward_states = self.forward_rnn(x, src_mask)
        # After the flip, padding comes first, and the mask keeps the hidden state at zero there.
        backward_states = self.backward_rnn(x.flip(1), src_mask.flip(1)).flip(1)
        return torch.cat([forward_states, backward_states], dim=2)


# %% [markdown]
# ### Bahdanau attention
#
# One choice remains: when to attend. **Bahdanau attention** takes the *previous* hidden state as
# its query, with the additive score. The rest is the decoder that we already have, with $c_t$ in
# place of $c$. Its first hidden state comes from $h_1$, whose backward half has seen the whole
# sentence.
#
# $$
# \begin{aligned}
# c_t &= \operatorname{attention}(s_{t-1}, h_1, \dots, h_S) & s_0 &= \tanh(W_0 h_1) \\
# s_t &= \operatorname{GRU}([e(y_{t-1}); c_t], s_{t-1}) &
# o_t &= \operatorname{maxout}(W_o [s_t; e(y_{t-1}); c_t])
# \end{aligned}
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_bahdanau_attention(),
    "bahdanau",
    "Bahdanau's decoder attends first, and then updates its hidden state with the result.",
    alt="The previous decoder state scores four encoder states. A softmax gives weights, whose "
    "weighted sum enters the decoder's cell and the output layer.",
)


# %%
class AdditiveScore(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.v = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.key_proj = nn.Linear(width, width)  # U
        self.query_proj = nn.Linear(width, width, bias=False)  # W

    def forward(self, query, encoder_states):  # [B, D], [B, S, D] -> [B, S]
        hidden = self.query_proj(query)[:, None, :] + self.key_proj(encoder_states)  # [B, S, D]
        return hidden.tanh() @ self.v


class BahdanauDecoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bridge = nn.Linear(width, width)  # W_0
        self.score = AdditiveScore(width)
        self.cell = GRUCell(2 * width, width)
        self.output_proj = nn.Linear(3 * width, 2 * width)  # W_o

    def init_state(self, encoder_states):
        return self.bridge(encoder_states[:, 0]).tanh()

    def forward(self, y, s, encoder_states, src_mask):
        context, _ = compute_context(self.score(s, encoder_states), encoder_states, src_mask)
        s = self.cell(torch.cat([y, context], dim=1), s)
        return maxout(self.output_proj(torch.cat([s, y, context], dim=1))), s


model = Seq2Seq(BidirectionalEncoder(8), BahdanauDecoder(8), vocab_size=20, width=8)
library_model = Bahdanau(BahdanauSettings(**SMALL_MODEL), vocab_size=20)
assert_matches_library(
    model, library_model, score=library_model.attend, output_proj=library_model.maxout
)

# %% [markdown]
# ### Luong attention and input feeding
#
# **Luong attention** reverses the order. It updates the hidden state first, so its query already
# knows the previous token. It then blends state and context into the attentional state $a_t$
# (`attentional`), from which it predicts. Left at that, the RNN would never learn what had been
# attended to, and could translate a word twice or not at all. So $a_t$ is also handed to the next
# step, starting from $a_0 = 0$. This is **input feeding**.
#
# $$
# \begin{aligned}
# s_t &= \operatorname{RNN}([e(y_{t-1}); a_{t-1}], s_{t-1}) \\
# c_t &= \operatorname{attention}(s_t, h_1, \dots, h_S) \\
# o_t = a_t &= \tanh(W_c [c_t; s_t])
# \end{aligned}
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_luong_attention(),
    "luong",
    "Luong's decoder updates first and then attends. Input feeding passes the result on.",
    alt="The decoder's cell gives a new state, which scores four encoder states. The context and "
    "the state form the attentional state, which goes to the softmax and to the next step.",
)


# %%
class LuongDecoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bridge = nn.Linear(width, width)  # W_0
        self.cell = GRUCell(2 * width, width)
        self.key_proj = nn.Linear(width, width, bias=False)  # W of the general score
        self.attentional_proj = nn.Linear(2 * width, width)  # W_c

    def init_state(self, encoder_states):
        s = self.bridge(encoder_states[:, 0]).tanh()
        return s, torch.zeros_like(s)

    def forward(self, y, state, encoder_states, src_mask):
        s, attentional = state
        s = self.cell(torch.cat([y, attentional], dim=1), s)  # input feeding
        scores = compute_dot_scores(s, self.key_proj(encoder_states))
        context, _ = compute_context(scores, encoder_states, src_mask)
        attentional = self.attentional_proj(torch.cat([context, s], dim=1)).tanh()
        return attentional, (s, attentional)


model = Seq2Seq(BidirectionalEncoder(8), LuongDecoder(8), vocab_size=20, width=8)
library_model = Luong(LuongSettings(**SMALL_MODEL), vocab_size=20)
assert_matches_library(
    model,
    library_model,
    key_proj=library_model.attend,
    attentional_proj=library_model.attentional_proj,
)

# %% [markdown]
# The library adds dropout, stacked layers and a choice of cell: its `luong` preset has LSTMs, as
# the paper does. It computes the keys once for each sentence, where we did so at every step, and
# runs the encoder in one call of `nn.GRU` or `nn.LSTM`. Those take `bidirectional=True`, and then
# need `pack_padded_sequence` to skip the padding. In fairseq, Luong's design is `LSTMModel`, with
# `LSTMEncoder`, `LSTMDecoder` and `AttentionLayer`.
#
# ## Experiment: BLEU by sentence length
#
# We give Luong's model the same budget as the fixed context had, and score the test sentences in
# groups by their length.
#
# **Predict before you read on.** Will attention help on the shortest sentences too?

# %%
luong = chapter.train(corpus, preset="luong", **settings)
runs = {"rnn-fixed": fixed_context, "luong": luong}
sources, references = zip(*corpus.test, strict=True)
rows = chapter.evaluate("bottleneck", runs, corpus)
chapter.show_scores(rows, "parameters")
assert rows["luong"]["bleu"] > rows["rnn-fixed"]["bleu"]

# %% tags=["hide-input"]
rows_by_length = {}
for label, run in runs.items():
    hypotheses = run.translator().translate(sources)
    buckets = by_length(sources, hypotheses, references, "en", edges=(7, 10, 13, 17))
    rows_by_length[label] = {
        lengths: chapter.record(lengths, corpus, "test", score, experiment=label, sentences=count)
        for lengths, (count, score) in buckets.items()
    }

figure, (left, right) = plots.create_figure(2, height=3.0)
for label in runs:
    for axes, rows in ((left, rows_by_length[label]), (right, chapter.recorded_rows(label))):
        plots.plot_confidence_band(axes, list(rows), rows.values(), label)
left.set(title=f"{corpus_name}, computed here", xlabel="source words", ylim=0)
right.set(title="Multi30k, recorded", xlabel="source words", ylim=0)
left.legend()
chapter.show(
    figure,
    "lengths",
    "The fixed context falls away as sentences grow. Bands are 95% confidence intervals.",
    alt="BLEU against source length, on toy data and on Multi30k. In both, the model with "
    "attention is above the fixed-context model at every length.",
)
table([{"German": line, "with attention": luong.translator()(line)} for line in GERMAN])

# %% [markdown]
# The model with attention is ahead at every length, since even a short sentence is easier to look
# up than to squeeze into a vector. On the toy corpus its curve stays high. On real text it falls at
# the end, probably because long captions are freer and have rarer words, but it keeps a larger
# fraction of its score.
#
# ## Look inside: attention as word alignment
#
# Nobody showed the model an alignment, and it has no use for one except to predict. Here is what it
# does with a clause whose verbs German puts last. Step through the translation, and watch the
# weights when *bought* is due. This section uses the toy corpus at every scale, because only there
# do we know the right links.

# %%
translator = chapter.train(toy_corpus, preset="luong", **TOY).translator()
PAIR = (
    "Die Frau weiß, dass das Kind eine rote Lampe gekauft hat.",
    "The woman knows that the child bought a red lamp.",
)
attention = translator.attention(*PAIR)  # weights are [layers, heads, T, S]

# %% tags=["hide-input"]
chapter.show_stepper(
    steppers.build_attention_stepper(attention.source, attention.target, attention.weights[0, 0]),
    "The attention weights of Luong's model, one target token at a time.",
)
chapter.show(
    plots.plot_attention(attention.source, attention.target, attention.weights[0, 0]),
    "weights",
    "All steps at once, one in each row. Attention leaves the diagonal for 'bought'.",
    alt="A heat map of attention weights, with English tokens as rows and German tokens as "
    "columns. It is dark along the diagonal, except that 'bought' attends to the end.",
)

# %% [markdown]
# One picture proves little, so we count. Link each target word to the source word with the most
# weight, and call those links $A$. Our grammar knows the true ones, $G$. The
# **alignment error rate** (AER) is 0 when the two sets are equal, and 1 when they have no link in
# common:
#
# $$
# \text{AER} = 1 - \frac{2 \, |A \cap G|}{|A| + |G|}
# $$
#
# For comparison we have IBM Model 1, and a baseline that ignores the words and follows the
# diagonal.


# %% tags=["hide-input"]
def get_gold_links(example):
    """Return (German index, English index) pairs, with punctuation left out of the indices."""
    german, english = (
        {i: n for n, i in enumerate(i for i, word in enumerate(words) if word not in ",.")}
        for words in (example.german_words, example.english_words)
    )
    return [(german[j], english[i]) for i, j in example.alignment if i in english]


def align_words(pair, probs):
    """Link each target word to the source word with the highest `probs`, then the nearest one."""
    source_words, target_words = map(split_words, pair)
    links = []
    for j, y in enumerate(target_words):
        target_position = (j + 0.5) / len(target_words)
        candidates = [
            (probs.get((x, y), 0), -abs((i + 0.5) / len(source_words) - target_position), i)
            for i, x in enumerate(source_words)
        ]
        links.append((max(candidates)[2], j))
    return links


examples = toy.examples(200, "test")
pairs = [example.pair[::-1] for example in examples]
gold_links = [get_gold_links(example) for example in examples]
predicted_links = {
    "diagonal": [align_words(pair, {}) for pair in pairs],
    "IBM Model 1": [align_words(pair, lexicon) for pair in pairs],
}
results = translator.stream_attention(*zip(*pairs, strict=True))
predicted_links["attention"] = [result.links for result in results]
error_rates = {
    label: alignment_error_rate(links, gold_links) for label, links in predicted_links.items()
}
table(
    [{"aligner": label, "AER": f"{value:.2f}"} for label, value in error_rates.items()],
    f"Computed here on {len(pairs)} synthetic test pairs. Lower is better.",
)
assert error_rates["attention"] < error_rates["diagonal"]

# %% [markdown]
# The model has found much of the alignment without being asked to. Do not expect that of every
# model, though. Attention serves prediction, and any hidden state that holds the answer will do: in
# a bidirectional encoder the article's state has seen the noun, and the noun's has seen the
# article. A model that always attended one word too early could translate just as well. So
# attention weights *can* be an alignment, but nothing in the loss makes them one.
#
# ## Scale up: score functions and deep RNNs
#
# The recorded run gave each of the two main models five minutes on Multi30k, from German to
# English.

# %% tags=["hide-input"]
SAMPLE_SENTENCES = [
    "Ein Hund läuft über eine Wiese.",
    "Zwei Frauen in blauen Jacken warten vor einem Laden, während ein kleiner Junge mit einem "
    "gelben Ball auf der Straße spielt.",
]
if chapter.scale != "toy":
    chapter.record_samples(
        [
            {"German": line} | {label: run.translator()(line) for label, run in runs.items()}
            for line in SAMPLE_SENTENCES
        ]
    )
chapter.show_recorded_scores("bottleneck", "parameters", "steps")
table(
    chapter.recorded()["samples"], "The recorded models' translations of sentences that we wrote."
)

# %% [markdown]
# The model with attention is about ten points ahead, and the long sample shows why: the fixed
# context gets the first clause roughly right, and then turns a boy with a yellow ball into a man in
# a yellow helmet. Bahdanau et al. report a similar gap on WMT14 English-French, with a tokenized
# BLEU of 17.82 for the fixed context and 26.75 with attention. The statistical system in their
# table still had 33.30.
#
# The smaller choices are too close for toy data, so only the recorded run compares them, at 75
# seconds each. Its last contestant is DeepLAU, a **stacked RNN**, in which each layer's hidden
# states are the next layer's inputs. There the gradient must also pass a tanh in every layer on its
# way down. The **linear associative unit** (LAU) is a GRU with one more gate, $g$, which lets a
# linear function of the input go round the tanh. With $\tilde h_t$ for the result of its GRU-like
# update:
#
# $$
# h_t = (1 - g) \odot \tilde h_t + g \odot W_x x_t
# $$
#
# Keep that thought for the next chapter, whose residual connections do the same without a gate.

# %%
VARIANTS = {
    "general": {"preset": "luong"},
    "dot": {"preset": "luong", "attention_score": "dot"},
    "concat": {"preset": "luong", "attention_score": "concat"},
    "bahdanau": {"preset": "bahdanau"},
    "deeplau": {"preset": "deeplau"},
}
if chapter.scale != "toy":
    budget = chapter.choose(toy=TOY, laptop={"minutes": 1.25, "width": 128}, full=settings)
    variant_runs = {
        label: chapter.train(corpus, **overrides | budget) for label, overrides in VARIANTS.items()
    }
    chapter.evaluate("variants", variant_runs, corpus, "valid")
chapter.show_recorded_scores("variants", "parameters", "steps")

# %% [markdown]
# The three scores cannot be told apart. Each row is one seed, and its confidence interval covers
# only the choice of sentences, while another seed can move such a run by a point. Bahdanau's model
# is about three points behind, but it differs in its cell, its output layer and the order of its
# steps, and this run cannot say which matters. DeepLAU got half as many updates in the same time.
# Its paper reports gains over a GRU stack after long training, which 75 seconds neither confirm nor
# refute.
#
# ```bash
# python chapters/04_attention.py --scale laptop
# python chapters/04_attention.py --scale full --dry-run
# nmt train --data multi30k --preset luong --minutes 5 --out my-rnn
# echo "Ein Hund läuft." | nmt translate my-rnn --alignments
# ```
#
# The second line prints the plan and the cost for a GPU, which we have not run.
#
# ## Limits
#
# Our two main models differ in more than attention: one has a forward GRU encoder, and the other a
# bidirectional LSTM. So not all of their gap is due to attention. The fixed context also gains much
# from size and longer training. With both, and with the source reversed, Sutskever et al. made it
# work on long sentences.
#
# Attention does not cure the RNN's other weakness. Step $t$ must wait for step $t - 1$, in training
# too, so a sentence of thirty tokens is thirty small computations in a row, where a GPU needs one
# large one.
#
# ## Summary
#
# - An RNN updates a hidden state with the same cell at every position, and is trained by BPTT.
# - Gradient clipping handles exploding gradients. The gates of the LSTM and GRU give vanishing ones
#   a path that the network can keep open.
# - An encoder-decoder replaces a pipeline of counted tables with one network and one loss. A single
#   context vector is a bottleneck, and the longer the sentence, the more it costs.
# - Attention scores every key against a query, and returns the weighted mean of the values. The
#   score function mattered little here.
# - Attention weights can resemble a word alignment, but they serve prediction.
#
# ## Exercises
#
# 1. **Pencil.** In the worked example of attention, double the query. What are the weights now?
#    What do they tend to as it grows, and what does that do to the gradient?
# 2. **A famous slip.** The concat score is often quoted as $w^\top [s; h]$, with no tanh. Show, on
#    paper and in code, that its weights do not depend on $s$.
# 3. **Uniform attention.** Make the trained Luong model give equal weight to every source token,
#    without training it again. Predict its BLEU.
# 4. **Input feeding.** Show that with `input_feeding=False` the decoder's hidden states do not
#    depend on the attention weights. Why could such a model be made to train much faster?
# 5. **Open.** Nothing stops attention from skipping a source word. Can the sums of the weights over
#    all steps tell you when a translation has left something out?
#
# Worked answers are in the [solutions](solutions/04_attention.py).
#
# ## Reading
#
# - Brown, Della Pietra, Della Pietra and Mercer (1993), [*The Mathematics of Statistical Machine
#   Translation*](https://aclanthology.org/J93-2003/). The IBM models, and EM for word alignment.
# - Hochreiter and Schmidhuber (1997), *Long Short-Term Memory*. The cell state and its gates.
# - Pascanu, Mikolov and Bengio (2013), [*On the Difficulty of Training Recurrent Neural
#   Networks*](https://arxiv.org/abs/1211.5063). Vanishing and exploding gradients, and clipping.
# - Cho et al. (2014), [*Learning Phrase Representations using RNN Encoder-Decoder for Statistical
#   Machine Translation*](https://arxiv.org/abs/1406.1078). The GRU and the fixed context.
# - Sutskever, Vinyals and Le (2014), [*Sequence to Sequence Learning with Neural
#   Networks*](https://arxiv.org/abs/1409.3215). How far deep LSTMs get without attention.
# - Bahdanau, Cho and Bengio (2015), [*Neural Machine Translation by Jointly Learning to Align and
#   Translate*](https://arxiv.org/abs/1409.0473). Additive attention. Its appendix has every
#   equation.
# - Luong, Pham and Manning (2015), [*Effective Approaches to Attention-based Neural Machine
#   Translation*](https://arxiv.org/abs/1508.04025). The three scores, and input feeding.
# - Wang, Lu, Zhou and Liu (2017), [*Deep Neural Machine Translation with Linear Associative
#   Unit*](https://arxiv.org/abs/1705.00861). How to train a deep stack of RNNs.
