# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Non-autoregressive translation
#
# **Must a translation be generated one token at a time?**
#
# In training, a Transformer processes all the positions of a target at once. At inference it goes
# back to one token per step, and a user waits for every step. In this chapter we build a model that
# generates the whole sentence in one pass, watch it fail in a way that is worth understanding, and
# recover some of the lost quality. By the end you will be able to:
#
# - state the conditional independence assumption, and calculate what it costs;
# - implement length prediction, the uniform copy, mask-predict and the semi-autoregressive mask;
# - explain why these models are trained by knowledge distillation;
# - judge a claimed speed-up by its baseline and its batch size.
#
# You need chapters 6 and 9. The toy run takes under a minute, and the `laptop` run about half an
# hour.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import math
from dataclasses import replace

import torch

from nmt_core import Translator, faults
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.inference_benchmark import benchmark_decoding
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.corpora import Corpus
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.tokenizer import BOS, EOS, MASK
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.non_autoregressive import CMLM
from nmt_core.models.semi_autoregressive import SAT
from nmt_core.search.mask_predict import MAX_LENGTH_OFFSET, mask_predict
from nmt_core.settings.models import CMLMSettings, SATSettings

chapter = Chapter("19_non_autoregressive", SCALE)
torch.manual_seed(chapter.seed)
TINY = {"width": 32, "steps": 150, "valid_every": 150, "dropout": 0.0, "label_smoothing": 0.0}
LAPTOP = {"width": 96, "encoder_layers": 3, "decoder_layers": 2}
corpus_name, teacher_settings = chapter.plan(
    toy=("toy", TINY),
    laptop=("multi30k", LAPTOP | {"steps": 2000, "batch_tokens": 1536, "valid_every": 2000}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=5,
)

# %% [markdown]
# ## Latency of autoregressive decoding
#
# Every model so far has been **autoregressive**: it predicts each token $y_t$ of the target $y$
# from the source $x$ and from the tokens $y_{<t}$ before it.
#
# $$
# p(y \mid x) = \prod_{t=1}^{T} p(y_t \mid y_{<t}, x)
# $$
#
# This is the chain rule of probability, so it assumes nothing. In training we know $y_{<t}$ in
# advance, and teacher forcing computes all $T$ factors in one decoder pass. At inference $y_{<t}$
# is the model's own output, so pass $t$ cannot start until pass $t-1$ has finished. The KV cache of
# chapter 6 makes each pass cheaper, but does not reduce their number. Here is the bundled model:

# %%
bundled = Translator.load("de-en")
lines = ["Ein Hund läuft.", "Ein alter Mann mit einem Hut liest vor einem Haus eine Zeitung."]
table(
    [
        {"translation": bundled(line, beam=1), "decoder passes": bundled.steps([line], beam=1)[0]}
        for line in lines
    ],
    "Computed here, with greedy search: one pass for each token, and one for EOS.",
)

# %% [markdown]
# There are two measures of speed, and this chapter depends on keeping them apart. **Latency** is
# the time from submitting one sentence to receiving its translation. **Throughput** is the number
# of sentences translated per second when many are waiting. Batching raises throughput, because it
# gives the hardware many sentences to work on in each pass. It does nothing for the user who has
# just one sentence.
#
# For that user, a pass multiplies each weight matrix by a single vector. Much of the time goes into
# fetching the weights and launching the operations, and computing twenty positions would cost
# little more than computing one. If we could fill those twenty positions with the tokens of *the
# same sentence*, latency would fall.
#
# ## The non-autoregressive Transformer
#
# What makes the positions wait is the $y_{<t}$ in each factor. **Non-autoregressive translation**
# (NAT; Gu et al. 2018) removes it:
#
# $$
# p(y \mid x) = p(T \mid x) \prod_{t=1}^{T} p(y_t \mid x, T)
# $$
#
# Unlike the chain rule, this is an assumption. It is called **conditional independence**: once the
# source and the length $T$ are given, knowing one target token tells us nothing more about any
# other. The most probable sentence of a given length is then just the most probable token at each
# position, and one decoder pass finds it exactly.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_nat(),
    "nat",
    "A NAT predicts the length first, and then every token in one decoder pass.",
    alt="An encoder feeds a length classifier and a decoder with no causal mask. The decoder's "
    "input is the source, stretched from four tokens to five, and it outputs all tokens at once.",
)

# %% [markdown]
# The encoder and the layers are those of chapter 5. Three things change: the decoder needs to be
# told the length, it needs some input, and it loses its causal mask.
#
# ### Length prediction
#
# An autoregressive decoder discovers the length when it generates EOS. A parallel decoder must know
# how many positions to compute before it starts, so we add a classifier for **length prediction**.
# A translation is usually about as long as its source, so the classes are the *differences* $T-S$
# from $-128$ to $127$, where $S$ is the source length. One class, "two tokens longer", then serves
# sources of every length. Both lengths count EOS.
#
# $$
# p(T \mid x) = \operatorname{softmax}(W_L \bar h + b_L)_{T - S + 128},
# \qquad \bar h = \frac{1}{S} \sum_{j} (W_V h_j + b_V)
# $$
#
# Here $h_j$ is the encoder's hidden state at source position $j$, and $W_L, b_L$ are the parameters
# of `length_head`. Any summary $\bar h$ of the source would do. Ours is the mean of the values that
# the first cross-attention layer has already computed, with its projection $W_V, b_V$.
#
# ### Uniform copy and fertility
#
# The decoder has no earlier target tokens to embed, so we give it the source again, stretched or
# squeezed to $T$ positions. In the **uniform copy**, target position $t$ receives source token
# $j(t)$, with both counted from 0:
#
# $$
# j(t) = \left\lfloor t \, \frac{S - 1}{T - 1} + \frac{1}{2} \right\rfloor
# $$
#
# The first positions correspond, the last ones correspond, and the others are interpolated and
# rounded. With $S=4$ and $T=5$, the products are 0, 0.75, 1.5, 2.25 and 3, which round to 0, 1, 2,
# 2 and 3. So *läuft* is copied twice, as in the diagram. The positional encoding is added
# afterwards, and distinguishes the two copies.


# %%
def copy_uniformly(source, target_length):
    """Stretch or squeeze the ids `source` [S] to [target_length], which is at least 2."""
    t = torch.arange(target_length)
    source_positions = (t * (len(source) - 1) / (target_length - 1) + 0.5).floor().long()
    return source[source_positions]


source = torch.tensor([11, 12, 13, EOS])  # ein Hund läuft </s>
assert copy_uniformly(source, 5).tolist() == [11, 12, 13, 13, EOS]

fertilities = torch.tensor([1, 1, 2, 1])
assert source.repeat_interleave(fertilities).equal(copy_uniformly(source, 5))

# %% [markdown]
# The last two lines describe the same input in another way. The **fertility** $f_j$ of a source
# token is the number of target tokens that it gives rise to, an idea from statistical machine
# translation. *Läuft* becomes *is running*, and has fertility 2. A word that is not translated has
# fertility 0. The fertilities determine both the decoder's input and the length, $T = \sum_j f_j$.
#
# The uniform copy found the right fertilities here by coincidence: it would double the third token
# of any four. Gu et al. get better results by *predicting* each $f_j$ from the encoder, with labels
# from a word aligner. The fertilities are then a plan that all positions share, which settles some
# choices before the tokens are predicted. We implement their simpler variant, the uniform copy,
# which needs no aligner.
#
# ### The training loss
#
# In training we use the reference's true length, and minimize the cross-entropy of the tokens plus
# that of the length:
#
# $$
# \mathcal{L} = -\sum_{t=1}^{T} \log p(y_t \mid x, T) \; - \; 0.1 \, T \log p(T \mid x)
# $$
#
# The factor $T$ is there because the trainer divides by the number of tokens. After that division,
# the length counts a tenth as much as the mean token. No causal mask is needed: its purpose was to
# hide the labels from the decoder, and now they are not in its input at all.


# %%
def compute_nat_log_probs(model, source, target_length):
    """Return log p(y_t | x, T) [T, V] and log p(T - S + 128 | x) [256], for `source` [S]."""
    state = model.start(source[None])  # runs the encoder
    summary = state.encoder_kv[0].values.mean(dim=2).flatten()  # [1, H, S, D/H] -> [D]
    length_log_probs = model.length_head(summary).log_softmax(dim=-1)

    input_ids = copy_uniformly(source, target_length)  # [T]
    attend_everywhere = torch.ones(target_length, target_length, dtype=torch.bool)
    hidden, _ = model.decode(state, input_ids[None], attend_everywhere)  # [1, T, D]
    return model.head(hidden[0]), length_log_probs


def compute_nat_loss(model, source, target):
    """Return the loss of one pair of ids, `source` [S] and `target` [T]."""
    length = len(target)
    token_log_probs, length_log_probs = compute_nat_log_probs(model, source, length)
    token_loss = -token_log_probs[torch.arange(length), target].sum()
    length_loss = -length_log_probs[length - len(source) + MAX_LENGTH_OFFSET]
    return token_loss + 0.1 * length * length_loss


# %% [markdown]
# ## The multi-modality problem
#
# Conditional independence is false for language, and the smallest corpus that shows it has one
# source with two correct translations. German allows both *Das Kind liest heute* and *Heute liest
# das Kind*. We train a Transformer and a NAT on just these two pairs, until neither can improve.
# First we use the trained NAT to check our functions against the library's.

# %%
SOURCE, TARGETS = "The child reads today.", ["Das Kind liest heute.", "Heute liest das Kind."]


def train_tiny_model(preset, targets):
    """Return a translator of the family `preset`, trained on SOURCE with each of `targets`."""
    pairs = [(SOURCE, target) for target in targets]
    corpus = Corpus("en", "de", train=pairs, valid=pairs[:1], test=[])
    run = chapter.train(corpus, preset=preset, subword_type="bpe", vocab_size=500, **TINY)
    return Translator.load(run.directory, device="cpu")


def encode_sentence(translator, text):
    """Return the ids of `text`, followed by EOS."""
    return torch.tensor([*translator.tokenizer.encode([text])[0], EOS])


transformer = train_tiny_model("transformer", TARGETS)
nat = train_tiny_model("nat", TARGETS)
source, target = encode_sentence(nat, SOURCE), encode_sentence(nat, TARGETS[0])

for length in range(2, 20):
    expected = nat.model.initialize_output_tokens(source[None], torch.tensor([[length]]), length, 0)
    torch.testing.assert_close(copy_uniformly(source, length), expected[0, 0])

batch = TranslationBatch(source[None], target[None], torch.arange(len(target)), target)
expected = nat.model.compute_loss(batch, CrossEntropy(0.0))
torch.testing.assert_close(compute_nat_loss(nat.model, source, target), expected)

# %% [markdown]
# **Predict before you read on.** A perfectly trained Transformer gives each of the two translations
# a probability of one half. What does a perfectly trained NAT give them?


# %%
@torch.no_grad()
def compute_nat_probability(translator, text):
    """Return p(text | SOURCE) under a NAT: the length's probability times each token's."""
    source, target = encode_sentence(translator, SOURCE), encode_sentence(translator, text)
    token_log_probs, length_log_probs = compute_nat_log_probs(translator.model, source, len(target))
    log_prob = length_log_probs[len(target) - len(source) + MAX_LENGTH_OFFSET]
    return (log_prob + token_log_probs[torch.arange(len(target)), target].sum()).exp().item()


sentences = [*TARGETS, "Das liest liest Kind.", "Heute Kind das heute."]
transformer_probs = [math.exp(s.log_prob) for s in transformer.score([SOURCE] * 4, sentences)]
nat_probs = [compute_nat_probability(nat, sentence) for sentence in sentences]
assert sum(transformer_probs[:2]) > 0.9
assert all(abs(probability - 1 / 16) < 0.02 for probability in nat_probs)

# %% tags=["hide-input"]
table(
    [
        {"sentence": sentence, "Transformer": f"{first:.3f}", "NAT": f"{second:.3f}"}
        for sentence, first, second in zip(sentences, transformer_probs, nat_probs, strict=True)
    ],
    "Computed here: the probability of two correct translations, and of two mixtures of them.",
)
marginals = compute_nat_log_probs(nat.model, source, len(target))[0][:-1].detach().exp()
token_ids = list(dict.fromkeys(i for ids in nat.tokenizer.encode(TARGETS) for i in ids))
words = [token.lstrip("▁") for token in nat.tokenizer.convert_ids_to_tokens(token_ids)]
positions = [f"position {t}" for t in range(1, len(target))]
figure, axes = plots.create_figure(height=2.7, width=6)
image = plots.plot_heatmap(axes, words, positions, marginals[:, token_ids])
figure.colorbar(image, label="probability")
chapter.show(
    figure,
    "modes",
    "Computed here. Each position divides its probability between the two translations.",
    alt="A heat map of positions by tokens. Each of the first four positions gives one half to "
    "each of two tokens, and the fifth gives everything to the full stop.",
)

# %% [markdown]
# The Transformer makes one real decision, at the first token. After *Das* the rest is certain. The
# NAT makes the same decision four times, independently, once at each position where the two
# translations differ. It spreads its probability evenly over $2^4 = 16$ sentences, of which 14 are
# mixtures. *Das liest liest Kind* says one word twice. *Heute Kind das heute* does too, and has
# lost its verb. The NAT rates both as highly as the correct ones.
#
# Each correct translation is a mode, or peak, of the true distribution, and this failure is the
# **multi-modality problem**. It is not a failure of training. The loss is a sum with one term for
# each position, and each term is smallest when the model outputs the **marginal distribution** of
# that position: how often each token occurs there, whatever the others are. The heat map shows
# exactly those marginals, so this NAT is already optimal. More layers would not help either.
# Self-attention lets positions exchange hidden states, but the tokens are chosen after the last
# layer, and no position ever learns what another has chosen.
#
# We can say exactly what is lost. For a fixed source and length, let $H$ be the entropy of the true
# distribution. The lowest cross-entropy of an autoregressive model is $H(y)$, and that of a NAT is
# the sum of the entropies of the marginals. The difference is the **total correlation** of the
# tokens:
#
# $$
# C = \sum_{t=1}^{T} H(y_t) - H(y)
# $$
#
# Our corpus has $H(y) = 1$ bit, for one choice between two sentences, and four positions of one bit
# each. So $C = 3$ bits, and the NAT gives each correct sentence $2^3$ times too little probability:
# 1/16 in place of 1/2. Real sentences have many such choices, of word order, of synonyms and of
# optional words, and an optional word shifts every token after it.
#
# ### Measuring repeated and missing tokens
#
# A mixture typically takes a word from both translations or from neither, so we count those two
# errors. A token is *repeated* if it equals one of the nine before it. A token of the reference is
# *missing* if the output lacks it. Good translations have some of each, since *a* may well occur
# twice and a synonym counts as a miss. So we report the two fractions, $r$ and $m$, as percentage
# increases over those of the autoregressive Transformer, $r_0$ and $m_0$:
#
# $$
# \text{Rep} = 100 \, \frac{r - r_0}{r_0}, \qquad \text{Mis} = 100 \, \frac{m - m_0}{m_0}
# $$
#
# A Rep of 100 means twice as many repetitions. In the example below, one of three output tokens is
# repeated and two of four reference tokens are missing.

# %%
assert faults(["a a b"], ["a b c d"]) == (1 / 3, 1 / 2)

# %% [markdown]
# ## Why knowledge distillation helps
#
# The total correlation is a property of the *data*. If we cannot change the model, we can change
# the data so that each source has one translation. That is what **sequence-level knowledge
# distillation** from chapter 9 does: an autoregressive teacher translates the training sources, and
# its outputs replace the references. Beam search returns one mode, and tends to prefer the same
# wording and word order in similar sentences.

# %%
teacher_output = transformer(SOURCE)
distilled_nat = train_tiny_model("nat", [teacher_output])
probability = compute_nat_probability(distilled_nat, teacher_output)
note(f"Computed here: the distilled NAT gives '{teacher_output}' probability {probability:.2f}.")
assert teacher_output in TARGETS and probability > 0.9

# %% [markdown]
# The architecture is the same, and now nearly all of its probability is on a correct sentence. It
# has lost the other translation, which does not matter if we need only one.
#
# In a real corpus few sources occur twice, but the same *phrases* occur thousands of times, and
# different translators treat them differently. The teacher's translations are less accurate than
# the references, and more consistent. In chapter 9 the aim of distillation was to compress a large
# model into a small one. Here teacher and student are the same size, and the aim is to simplify the
# training distribution. The recorded run below measures how much that is worth.
#
# ## Mask-predict and iterative refinement
#
# A second remedy is to let positions see each other's choices after all, in a few rounds. Had we
# told the NAT that the first token is *Heute*, the other three would have been certain.
# **Iterative refinement** generates a whole draft, keeps part of it, and predicts the rest again.
#
# This needs a model that can complete any partial translation. The **conditional masked language
# model** (CMLM; Ghazvininejad et al. 2019) is trained like chapter 13's BERT, but conditioned on a
# source. For each target we sample a count uniformly, from one token to all of them, and replace a
# random set $M$ of that many positions with `<mask>`. Only those positions have a loss:
#
# $$
# \mathcal{L}_{\text{CMLM}} = -\sum_{t \in M} \log p(y_t \mid y_{\setminus M}, x)
# $$
#
# Here $y_{\setminus M}$ is the target with the positions $M$ masked. The length loss is added as
# before, and the library doubles the token loss because about half of the tokens have one. BERT
# masks a small, fixed fraction. A CMLM must see every fraction, because decoding starts with
# everything masked and ends with almost nothing masked.
#
# The decoding algorithm is **mask-predict**. With $n = T - 1$ tokens before EOS and $I$ iterations,
# the first iteration predicts all $n$. After iteration $i$, we mask the $n_i$ tokens with the
# lowest probabilities, and the next iteration predicts those again:
#
# $$
# n_i = \max\left(1, \left\lfloor n \, \frac{I - i}{I} \right\rfloor\right)
# $$
#
# For six tokens and three iterations, we predict six, then four, then two. The number of decoder
# passes is $I$, however long the sentence is.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_mask_predict(),
    "mask_predict",
    "Repeated tokens tend to have low probabilities, so they are masked and predicted again.",
    alt="Three iterations turn 'a dog dog runs runs home' into 'a small dog is running home', "
    "with six, four and two positions masked.",
)


# %%
@torch.no_grad()
def run_mask_predict(model, source, token_count, iterations):
    """Return the tokens [n], their log-probabilities [n], and each iteration's (mask, tokens)."""
    state = model.start(source[None])  # the encoder runs only once
    tokens = torch.full([token_count], MASK)
    log_probs = torch.zeros(token_count)
    is_masked = torch.ones(token_count, dtype=torch.bool)
    history = []
    for i in range(1, iterations + 1):
        input_ids = torch.cat([tokens.masked_fill(is_masked, MASK), torch.tensor([EOS])])  # [T]
        hidden = model.forward_decoder(state, input_ids[None])[0, :-1]  # [n, D]
        best_log_probs, best_tokens = model.head(hidden).max(dim=-1)
        tokens = torch.where(is_masked, best_tokens, tokens)
        log_probs = torch.where(is_masked, best_log_probs, log_probs)
        history.append((is_masked, tokens))

        mask_count = max(1, token_count * (iterations - i) // iterations)
        is_masked = torch.zeros(token_count, dtype=torch.bool)
        is_masked[log_probs.argsort(stable=True)[:mask_count]] = True
    return tokens, log_probs, history


untrained = CMLM(CMLMSettings(width=32, tie_embeddings=False), vocab_size=50).eval()
random_source = torch.randint(10, 50, [7])
all_masked = torch.tensor([[MASK] * 8 + [EOS]])
none_suppressed = torch.tensor([], dtype=torch.long)
for iterations in (1, 2, 4, 10):
    tokens, log_probs, _ = run_mask_predict(untrained, random_source, 8, iterations)
    with torch.no_grad():
        state = untrained.start(random_source[None])
        expected_tokens, expected_log_probs = mask_predict(
            untrained, state, all_masked, all_masked == MASK, none_suppressed, iterations
        )
    torch.testing.assert_close(tokens, expected_tokens[0, :-1])
    torch.testing.assert_close(log_probs, expected_log_probs[0, :-1])

# %% [markdown]
# Note the two calls of `torch.where`. A token that was not masked keeps its *old* probability. The
# decoder does produce an output at that position, but it was never trained there and can see the
# token in its input, so that output means nothing.
#
# Now we train a CMLM on both translations, with no distillation, and follow four iterations.

# %%
cmlm = train_tiny_model("cmlm", TARGETS)
tokens, _, history = run_mask_predict(cmlm.model, encode_sentence(cmlm, SOURCE), len(target) - 1, 4)
translation = cmlm.tokenizer.decode(tokens.tolist())
assert translation == cmlm(SOURCE, beam=1, passes=4)
assert translation in TARGETS

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=2.0, width=6)
plots.plot_token_grid(
    axes,
    [cmlm.tokenizer.convert_ids_to_tokens(tokens.tolist()) for _, tokens in history],
    [[plots.ORANGE if masked else plots.GREY for masked in mask] for mask, _ in history],
)
axes.set(yticklabels=[f"iteration {i}" for i in range(1, 5)], title=SOURCE)
chapter.show(
    figure,
    "passes",
    "Computed here. Orange tokens were just predicted and grey ones kept. The result is one mode.",
    alt="Four rows of five tokens, in which five, three, two and one are newly predicted. The "
    "last row is a correct German translation.",
)

# %% [markdown]
# The first iteration is a NAT: four near-ties, decided by tiny differences that depend on the seed,
# and usually a mixture. Then two tokens are kept. One is the full stop, and the other is whichever
# word happened to be most probable. That word belongs to only one of the translations, so the
# second iteration completes that translation. Had we kept two words from different translations,
# the model would have faced an input that it never saw in training. This is why more iterations,
# which commit to fewer tokens at a time, give better translations.
#
# ## Length beam and rescoring
#
# Mask-predict can replace a token, but cannot insert or delete one. If the predicted length is one
# too many, some position must be filled, often with a repetition. A **length beam** decodes the few
# most probable lengths as one batch, and keeps the candidate with the best score:
#
# $$
# \text{score}(y) = \frac{1}{T} \Big( \log p(T \mid x) + \sum_{t < T} \log p_t \Big)
# $$
#
# Here $p_t$ is the probability that token $t$ had when it was last predicted, `log_probs` above.
#
# A plain NAT is a poor judge of its candidates, as we saw: it cannot tell a mixture from a correct
# sentence. The teacher can. Although the teacher *generates* sequentially, it *scores* a finished
# sentence in one pass, by teacher forcing. So **rescoring** the candidates by the teacher's mean
# log-probability adds only one sequential pass. In **noisy parallel decoding** the candidates are
# sampled: Gu et al. sample fertilities, and we sample the length and perturb the copy positions.
#
# ## The semi-autoregressive Transformer
#
# The last remedy goes only part of the way. The **semi-autoregressive Transformer** (SAT; Wang et
# al. 2018) divides the target into groups $G_1, G_2, \dots$ of $K$ adjacent tokens. The tokens of a
# group are conditionally independent, but each is conditioned on all earlier groups:
#
# $$
# p(y \mid x) = \prod_{g=1}^{\lceil T/K \rceil} \; \prod_{t \in G_g} p(y_t \mid G_{<g}, x)
# $$
#
# Decoding takes $\lceil T/K \rceil$ passes, and stops at EOS, so no length is predicted. With $K=1$
# this is the ordinary Transformer.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_sat(),
    "sat",
    "With K = 2, SAT takes half as many passes, and its mask is causal between groups.",
    alt="Three decoder steps each take two tokens and output the next two. Beside them is a six "
    "by six attention mask, shaped like a staircase with steps two positions wide.",
)

# %% [markdown]
# Two changes to training suffice. The decoder's input is the target shifted right by $K$ positions,
# behind $K$ copies of BOS, so that each group's input is the previous group. And the causal mask is
# relaxed to a **block-causal mask**. With positions counted from 0, query $t$ may attend to key $u$
# if
#
# $$
# \lfloor u / K \rfloor \le \lfloor t / K \rfloor .
# $$
#
# Position 2 may attend to position 3, to its right. That reveals no label, because the input at
# position 3 is token 1, which belongs to the previous group. We check this too: changing token 2
# must leave the outputs for tokens 0 to 3 unchanged.


# %%
def run_sat_decoder(model, source, target, group_size):
    """Return the hidden states [T, D] that predict `target` [T], a whole number of groups."""
    input_ids = torch.cat([torch.full([group_size], BOS), target[:-group_size]])  # [T]
    groups = torch.arange(len(target)) // group_size  # 0 0 1 1 2 2
    mask = groups[None, :] <= groups[:, None]  # [T queries, T keys], True where allowed
    hidden, _ = model.decode(model.start(source[None]), input_ids[None], mask)
    return hidden[0]


sat = SAT(SATSettings(width=32, group=2), vocab_size=50).eval()
target = torch.tensor([20, 21, 22, 23, 24, EOS])
hidden = run_sat_decoder(sat, random_source, target, group_size=2)
shifted_by_one = torch.tensor([[BOS, 20, 21, 22, 23, 24]])  # the library shifts it further
torch.testing.assert_close(hidden, sat(random_source[None], shifted_by_one)[0])

changed = run_sat_decoder(sat, random_source, torch.tensor([20, 21, 40, 23, 24, EOS]), 2)
torch.testing.assert_close(changed[:4], hidden[:4])
assert not changed[4:].allclose(hidden[4:])

# %% [markdown]
# ## The same models in the library and in fairseq
#
# The library's versions add batching with padding, the length beam, the suppression of special
# tokens, and a KV cache for SAT. A NAT or CMLM cannot use a cache for self-attention: without a
# causal mask, changing one input changes the hidden state of every position.
#
# | Here | `nmt_core` | fairseq |
# |---|---|---|
# | NAT | `NAT`, `--preset nat` | `NATransformerModel` |
# | `copy_uniformly` | `NAT.initialize_output_tokens` | `_uniform_assignment` |
# | CMLM | `CMLM`, `--preset cmlm` | `CMLMNATransformerModel` |
# | `run_mask_predict` | `mask_predict`, `--passes` | `_skeptical_unmasking` chooses the masks |
# | length beam | `--beam` | `--iter-decode-with-beam` |
# | rescoring | `--rescore` | `--iter-decode-with-external-reranker` |
#
# ## Experiment: quality against latency
#
# Two sentences can show a mechanism, but cannot rank methods. For that we use the recorded run, on
# Multi30k from German into English. A Transformer teacher trains for 2,000 updates. Every student
# starts from its weights and trains for 2,800 more. The collapsed cell below is the whole
# experiment, and runs only at `laptop` or `full` scale.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    student_settings, latency_sample_count = chapter.choose(
        toy=({}, 0),
        laptop=({"steps": 2800, "batch_tokens": 1280, "valid_every": 2800, "dropout": 0.0}, 150),
        full=({"steps": 100_000}, 1000),
    )
    corpus = chapter.corpus(corpus_name, "de", "en")
    teacher = chapter.train(corpus, **teacher_settings)
    nat_run = chapter.train(corpus, preset="nat", teacher=teacher.directory, **student_settings)
    distilled_pairs = list(PreprocessedCorpus.load(nat_run.state_directory).iter_pairs())
    distilled = replace(corpus, train=distilled_pairs)

    def train_student(preset, data):
        """Train on the targets of `data` as they are, starting from the teacher's weights."""
        options = {"teacher": teacher.directory, "distil": "off", "preset": preset}
        return chapter.train(data, **options | student_settings).translator()

    GREEDY = {"beam": 1}
    setups = {
        "Transformer greedy": (teacher.translator(), GREEDY),
        "NAT on references": (train_student("nat", corpus), GREEDY),
        "NAT": (nat_run.translator(), GREEDY),
    }
    outputs, measures = benchmark_decoding(setups, corpus, "test", 1)
    error_rates = {name: measures[name] for name in ("repeated", "missing", "Rep", "Mis")}
    chapter.evaluate("targets", outputs, corpus, **error_rates)

    cmlm_student = train_student("cmlm", distilled)
    rescored = Translator.load(nat_run.directory, rescore=teacher.directory)
    del setups["NAT on references"]
    setups |= {
        "NAT, 9 lengths rescored": (rescored, {"beam": 9}),
        "NAT, 9 draws rescored": (rescored, {"beam": 9, "noisy": True}),
        **{f"CMLM, {n} passes": (cmlm_student, GREEDY | {"passes": n}) for n in (2, 4, 10)},
        "CMLM, 4 passes of 5 lengths": (cmlm_student, {"beam": 5, "passes": 4}),
        "SAT, K=2": (train_student("sat", distilled), GREEDY),
        "Transformer, beam 5": (teacher.translator(), {"beam": 5}),
    }
    outputs, measures = benchmark_decoding(setups, corpus, "test", latency_sample_count)
    chapter.evaluate("frontier", outputs, corpus, **measures)

chapter.show_recorded_scores("targets", "Rep", "Mis")

# %% [markdown]
# The two NATs differ only in their training targets. The teacher's translations are worth six BLEU
# over the human references, and remove a good part of both kinds of error. Even so, the distilled
# NAT repeats tokens nearly twice as often as its teacher, and is seven BLEU behind it. All the
# students from here on are distilled.
#
# Speed-ups are easy to inflate, by timing against a beam search or a decoder with no KV cache. Ours
# are against the teacher's *greedy* search, with its cache, from text to text. In the next table,
# `speedup` compares latencies, at batch size 1, and `speedup at 32` compares throughputs, at batch
# size 32. `steps` counts the sequential passes through the generating decoder.
#
# **Predict before you read on.** NAT takes one step for the teacher's fifteen. Will it be fifteen
# times as fast? And with 32 sentences in a batch?

# %% tags=["hide-input"]
recorded = chapter.recorded_rows("frontier")
figure, axes = plots.create_figure(height=3.4)
plots.plot_speed_quality(axes, recorded)
chapter.show(
    figure,
    "frontier",
    "Recorded. Every parallel decoder gives up some BLEU for its lower latency.",
    alt="BLEU against speed-up for ten decoding methods. The Transformer is at the top left, "
    "plain NAT at the bottom right, and SAT, CMLM and rescored NAT lie between them.",
)
chapter.show_recorded_scores("frontier", "steps", "speedup", "speedup_at_32", "Rep", "Mis")
teacher_row, nat_row = recorded["Transformer greedy"], recorded["NAT"]
note(
    f"Recorded: NAT takes {nat_row['milliseconds']:.1f} ms for a sentence, and the teacher "
    f"{teacher_row['milliseconds']:.1f} ms in {teacher_row['steps']:.0f} steps."
)

# %% [markdown]
# A fifteenth of the steps gives less than five times the speed. Tokenization and the encoder take
# as long as ever, and the one remaining pass covers every position.
#
# Each remedy then trades some of that speed for quality. Rescoring gains three BLEU or more,
# whichever way the candidates are made, but leaves little of the speed-up. Four iterations of
# mask-predict get about as far in less time. Ten take nearly as long as the teacher, and are still
# three BLEU behind it. A length beam of five gains more than those six extra iterations, which
# suggests that many of the remaining errors are errors of length. SAT, the most modest method, gets
# the same quality as that length beam at about the same latency: two BLEU below the teacher, at 1.7
# times its speed.
#
# Now read the column for batches of 32. There the hardware is busy anyway, so extra candidates are
# no longer free, and the methods that decode several are three to five times *slower* than the
# teacher. Parallel decoding reduces one user's latency. It does much less for the cost of
# translating a large file.
#
# ## Scale up
#
# On your own files, `--teacher` both replaces the targets and initializes the student. The
# [manual](../docs/parallel.md) has the options.
#
# ```bash
# nmt train --train pairs.de pairs.en --teacher big --preset cmlm --minutes 20 --out quick
# nmt translate quick --passes 4 < test.de
# python chapters/19_non_autoregressive.py --scale full --dry-run
# ```
#
# The last line prints the plan and the cost of this chapter on a GPU, which we have not run.
#
# ## Limits
#
# We timed small models on one CPU core, with short sentences. A GPU has far more idle hardware at
# batch size 1, so it should favour the parallel models more. Captions are probably translated more
# literally than news, which would leave fewer modes to mix.
#
# Each row is one seed, and its confidence interval covers only the sampling of test sentences. The
# paired intervals compare each system with the teacher, not with another student. The students have
# had more updates in total than the teacher, which favours them. Our NAT has no fertility model, so
# it is weaker than the best of Gu et al. Rep and Mis follow the paper of
# [chapter 20](20_recoversat.py), against which we could not check our definitions.
#
# ## Summary
#
# - Latency depends on the number of sequential decoder passes. Throughput depends on the total
#   computation.
# - A NAT predicts the length, and then treats the tokens as conditionally independent.
# - At best it learns each position's marginal distribution, so it mixes correct translations, and
#   repeats and omits tokens. This is the multi-modality problem.
# - Knowledge distillation removes modes from the data. Mask-predict, rescoring and SAT restore some
#   dependence between tokens, at the price of more passes.
# - Time against greedy search with a KV cache, and state the batch size and the hardware.
#
# ## Exercises
#
# 1. **Pencil.** Two correct translations of equal length, with probabilities 0.9 and 0.1, differ at
#    $n$ positions. What probability does a perfect NAT give to the two together? What does it
#    output if each position takes its most probable token?
# 2. **Three modes.** Find three translations of two words each, and their probabilities, for which
#    the most probable word at each position makes a sentence that is none of them. Calculate the
#    total correlation.
# 3. **Merging duplicates.** Merge equal adjacent words of a translation. Which of the two error
#    rates can that lower, and what can it break?
# 4. **Fixed costs.** Fit a line to the recorded latencies of CMLM with 2, 4 and 10 passes. What
#    speed-up over the teacher would remain if the decoder took no time at all?
# 5. **Open.** An autoregressive decoder of one layer under a deep encoder is also fast. When would
#    you prefer it?
#
# Worked answers are in the [solutions](solutions/19_non_autoregressive.py).
#
# ## Reading
#
# - Gu, Bradbury, Xiong, Li and Socher (2018),
#   [*Non-Autoregressive Neural Machine Translation*](https://arxiv.org/abs/1711.02281). The model,
#   fertilities, and the multi-modality problem.
# - Ghazvininejad, Levy, Liu and Zettlemoyer (2019),
#   [*Mask-Predict*](https://arxiv.org/abs/1904.09324). The CMLM and its decoding algorithm.
# - Wang, Zhang and Chen (2018),
#   [*Semi-Autoregressive Neural Machine Translation*](https://arxiv.org/abs/1808.08583). SAT, and
#   the trade-off as $K$ grows.
# - Zhou, Neubig and Gu (2020), [*Understanding Knowledge Distillation in Non-autoregressive Machine
#   Translation*](https://arxiv.org/abs/1911.02727). How distillation simplifies the training data.
# - Kasai, Pappas, Peng, Cross and Smith (2021),
#   [*Deep Encoder, Shallow Decoder*](https://arxiv.org/abs/2006.10369). The autoregressive baseline
#   that a speed-up should be measured against.
