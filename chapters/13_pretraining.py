# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Pre-training
#
# **A language model has seen far more text than our translation model ever will. How do we transfer
# what it knows?**
#
# Sentence pairs are scarce, and monolingual text is not. We follow one idea from word vectors to
# BERT, and then give a translation model with few pairs two language models: once as a starting
# point, and once as frozen helpers. By the end of this chapter you will be able to:
#
# - write the losses of word2vec, ELMo, GPT and BERT, and say which context each can use;
# - explain fine-tuning, and measure what it forgets;
# - fuse a frozen language model into an encoder, and distil one into a decoder;
# - design a control that separates transferred knowledge from added parameters.
#
# You need chapters 5, 9 and 11. The toy run takes about half a minute, and the `laptop` run about
# seven minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
import re
import shutil
from dataclasses import replace

import torch
from torch.nn.functional import cross_entropy, layer_norm, logsigmoid, normalize

from nmt_core import Translator, WordFolder, adopt_words
from nmt_core.course import Chapter, diagrams, note, plots, table, tasks
from nmt_core.course.language_models import Texts
from nmt_core.course.measures import mean_loss
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import BOS, EOS, MASK
from nmt_core.inference.scoring import score_texts
from nmt_core.losses.divergences import Prediction, distillation_loss, hidden_state_mse_loss
from nmt_core.models.apt import FusionLayer
from nmt_core.models.serialization import ModelBundle
from nmt_core.models.transformer_lm import MaskedLM, TransformerLM, mask_tokens
from nmt_core.models.word2vec import SkipGram
from nmt_core.models.word_model import LayerMix, WordLanguageModel
from nmt_core.settings.models import MaskedLMSettings, TransformerLMSettings
from nmt_core.settings.word_lm import SkipGramSettings, WordLMSettings
from nmt_core.training.embedding_mapping import EmbeddingMapper, EmbeddingPairs

chapter = Chapter("13_pretraining", SCALE)

# %% tags=["hide-input"]
VALIDATE_ONCE = {"valid_every": 10**6}
corpus_name, model_settings = chapter.plan(
    toy=("toy", {"width": 32, "feed_forward": 64, "steps": 160, "batch_tokens": 384}),
    laptop=("multi30k", {"width": 64, "feed_forward": 192, "steps": 500, "batch_tokens": 1024}),
    full=("iwslt14-de-en", {"width": 512, "feed_forward": 2048, "steps": 20_000}),
    runs=15,
)
model_settings |= VALIDATE_ONCE | {"positions": "sinusoidal"}
pair_count, vocab_size, layer_count, lm_steps = chapter.choose(
    toy=(120, 1200, 1, 400), laptop=(2000, 6000, 2, 2400), full=(20_000, 16_000, 6, 60_000)
)
full_corpus = chapter.corpus(corpus_name, "de", "en")
corpus = replace(full_corpus, train=full_corpus.train[:pair_count])
unused_pairs = full_corpus.train[pair_count:]
german = [source for source, _ in unused_pairs[::2]]
english = [target for _, target in unused_pairs[1::2]]  # so no two of these lines are a pair
if chapter.scale == "laptop":
    german = chapter.task(tasks.german_task).mono
    english = [target for _, target in unused_pairs]
if chapter.scale == "toy":
    corpus = replace(corpus, valid=corpus.valid[:40], test=corpus.test[:80])
    german, english = german[:1000], english[:1000]
note(f"{pair_count:,} pairs, beside {len(german):,} German and {len(english):,} English sentences.")


def build_texts(lines, side, preprocess=str):
    """Return `lines` for training, with `side` (0 or 1) of the corpus's held-out pairs."""
    splits = lines, *([pair[side] for pair in pairs] for pairs in (corpus.valid[:200], corpus.test))
    return Texts(("German", "English")[side], *(list(map(preprocess, split)) for split in splits))


# %% [markdown]
# ## Transfer learning
#
# With 2,000 pairs, a translation model must learn everything from 2,000 examples: that *Hund* means
# *dog*, but also that *Hund* is a noun, that it takes *der*, and that it is the kind of thing that
# runs. Only the first of these needs a translation. The rest could be learnt from German alone. And
# the pairs leave much out: in this chapter's recorded run, a third of the test sentences contain a
# subword that occurs in none of the training pairs.
#
# **Transfer learning** uses what was learnt on one task to do better on another. The first stage is
# **pre-training**, and it is nearly always **self-supervised**: the labels are cut from the text
# itself, by hiding a word and asking for it. No annotation is needed, so any text will do. The four
# methods that follow differ in two things: which context the prediction may use, and how much of
# the model is kept afterwards.
#
# ## Word embeddings: word2vec
#
# Words that occur in similar contexts have similar meanings. That is the
# **distributional hypothesis**, and **word2vec** (Mikolov et al. 2013) turns it into a loss. Every
# word has two vectors of width $D$: $v$, its embedding, and $u$, which is used when it is the
# context of another word.
#
# In the **skip-gram** model, each word predicts its neighbours within some radius. With a radius of
# 1, *a dog runs* gives four (word, context) pairs: (a, dog), (dog, a), (dog, runs) and (runs, dog).
# A softmax over the vocabulary would cost $V$ dot products for each. **Negative sampling** asks a
# cheaper question: is this pair real, or was its context word drawn at random? For a word $w$, its
# real context $o$, and $k$ sampled words $n_1, \dots, n_k$, the loss is that of a logistic
# regression:
#
# $$
# \mathcal{L} = -\log \sigma(u_o \cdot v_w) - \sum_{i=1}^{k} \log \sigma(-u_{n_i} \cdot v_w)
# $$
#
# The first term pulls $v_w$ towards the vector of its context. The second pushes it away from the
# negatives, without which all vectors could simply grow in one direction. If $u_o \cdot v_w = 2$
# and the only negative scores $-1$, the loss is $0.127 + 0.313 = 0.44$. Two words with the same
# neighbours are pulled towards the same vectors, and so end up near each other, even if they never
# occur together.
#
# The **continuous bag of words** (CBOW) model is the same the other way round. The mean embedding
# of the context $C$ takes the place of $v_w$, and predicts the word in the middle:
#
# $$
# v = \frac{1}{|C|} \sum_{o \in C} v_o
# $$

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_word2vec(),
    "word2vec",
    "Both models are two embedding tables and a dot product, with no hidden layer and no softmax.",
    alt="Skip-gram scores the embedding of dog against the context vectors of runs and of a random "
    "word. CBOW scores the mean of the embeddings of a and runs against dog and a random word.",
)

# %% [markdown]
# Two details deal with frequent words. Negatives are drawn in proportion to a word's count to the
# power 0.75, so a word that is 16 times as common is drawn only 8 times as often. And
# **subsampling** deletes frequent words from the text before the pairs are made, since the
# thousandth *the* teaches little. A word with relative frequency $f$ is kept with probability
#
# $$
# \min \big( 1, \sqrt{t / f} + t / f \big), \qquad t = 0.001
# $$
#
# ### Build it: the skip-gram loss
#
# We use a radius of 1 and no subsampling, so that the pairs are simply the adjacent words.


# %%
def compute_skip_gram_loss(v, u, word_ids, negative_ids):
    """Return the mean loss over the adjacent pairs of `word_ids` [T].

    `v` and `u` are the two tables [V, D]. `negative_ids` [T, k] holds each word's negatives.
    """
    losses = []
    for t, word_id in enumerate(word_ids):
        for context_index in (t - 1, t + 1):
            if 0 <= context_index < len(word_ids):
                positive_score = u[word_ids[context_index]] @ v[word_id]
                negative_scores = u[negative_ids[t]] @ v[word_id]  # [k]
                losses.append(-logsigmoid(positive_score) - logsigmoid(-negative_scores).sum())
    return torch.stack(losses).mean()


torch.manual_seed(chapter.seed)
skip_gram = SkipGram(SkipGramSettings(width=4, radius=1, negatives=5, subsample=1.0), vocab_size=10)
v = torch.nn.init.normal_(skip_gram.embed_tokens.weight)
u = torch.nn.init.normal_(skip_gram.context_embedding.weight)
skip_gram.counts.copy_(torch.arange(10, 0, -1))
word_ids = torch.tensor([4, 7, 2, 9])

torch.manual_seed(chapter.seed)
expected = skip_gram(word_ids[None])
torch.manual_seed(chapter.seed)
skip_gram.build_context_mask(word_ids[None])  # to consume the same random numbers as the library
negative_ids = (skip_gram.counts**0.75).multinomial(4 * 5, replacement=True).view(4, 5)
torch.testing.assert_close(compute_skip_gram_loss(v, u, word_ids, negative_ids), expected)

# %% [markdown]
# The library's [`SkipGram`](../nmt_core/models/word2vec.py) scores all pairs with one matrix
# product. It also samples a radius for each word, so that near neighbours count for more. We train
# it on English text, and list some words' nearest neighbours by **cosine similarity**, the dot
# product of two vectors after each is scaled to length 1.

# %% tags=["hide-input"]
english_words = build_texts(english, 1, lambda line: " ".join(re.findall(r"\w+", line.lower())))
WORD_SETTINGS = VALIDATE_ONCE | {"width": 32, "window": 24}
overrides, queries = {"steps": lm_steps // 2}, ("man", "red", "dog", "running", "two")
if chapter.scale == "toy":  # the grammar has so few words that all are frequent
    overrides, queries = {"steps": 600, "subsample": 1.0, "radius": 2}, ("man", "sees", "old")
run = chapter.train_lm(english_words, preset="skip-gram", **WORD_SETTINGS | overrides)
vectors = WordFolder.load(run.directory)
neighbours = {word: ", ".join(vectors.nearest(word)) for word in queries}
chapter.record("skip-gram", english_words, "train", experiment="vectors", near=neighbours)
for caption, lists in {
    "Computed here.": neighbours,
    "Recorded on Multi30k.": chapter.recorded_rows("vectors")["skip-gram"]["near"],
}.items():
    table([{"word": word, "nearest": others} for word, others in lists.items()], caption)

# %% [markdown]
# Nobody told the model what a verb, a colour or a number is, yet most neighbours are of the same
# kind as the word. The recorded one also finds mere association, such as a dog's *disc*. And it
# puts *red* beside *blue*, and *two* beside *three*: words that fit the same slot, but that a
# translation must never confuse.
#
# ## Contextual embeddings: ELMo
#
# A table has one row for *play*, whether children do it or actors are in one. The hidden state of a
# language model has no such trouble, because it depends on the sentence. Used as a word's
# representation, it is called a **contextual embedding**.
#
# A forward language model's state knows only the words so far. So **ELMo** (Peters et al. 2018)
# trains two LSTM language models, one forwards and one backwards, which share their embeddings and
# their output layer:
#
# $$
# \mathcal{L} = -\frac{1}{2} \sum_t \big( \log \overrightarrow{p}(w_t \mid w_{<t}) +
# \log \overleftarrow{p}(w_t \mid w_{>t}) \big)
# $$
#
# Then both are frozen. At each layer $l$, the two directions' states are concatenated, with the
# embedding as layer 0. Different layers are useful for different tasks, so each task learns its own
# weighted sum of them, with a score $s_l$ for each layer and one scale $\gamma$:
#
# $$
# h_{t,l} = [\, \overrightarrow{h}_{t,l} \,;\, \overleftarrow{h}_{t,l} \,], \qquad
# \text{ELMo}_t = \gamma \sum_{l=0}^{L} \text{softmax}(s)_l \, h_{t,l}
# $$
#
# Using a frozen model's activations as the input of another model is **feature extraction**.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_elmo(),
    "elmo",
    "ELMo's two directions are separate networks, whose states meet only in the final mix.",
    alt="A forward and a backward two-layer LSTM process the same three words. Their states are "
    "concatenated at each of three levels, and a learned mix of the levels goes to the task.",
)

# %% [markdown]
# The backward model is an ordinary language model that is given the reversed text. Its states must
# be reversed again, to line up with the words.


# %%
def compute_elmo_embeddings(model, input_ids, s, gamma):
    """Return the contextual embeddings [B, T, 2D] of `input_ids` [B, T]."""
    x = model.embed_tokens(input_ids)  # [B, T, D]
    forward_layers = model.forward_lm(x, None).layers  # L + 1 tensors [B, T, D]
    backward_layers = model.backward_lm(x.flip(1), None).layers
    mixed = 0
    for layer_index, weight in enumerate(s.softmax(dim=0)):
        directions = forward_layers[layer_index], backward_layers[layer_index].flip(1)
        mixed = mixed + weight * torch.cat(directions, dim=2)
    return gamma * mixed


elmo = WordLanguageModel(WordLMSettings(width=8, layers=2, bidirectional=True), 20).eval()
mix = LayerMix(layers=3)
torch.nn.init.normal_(mix.s)
input_ids = torch.randint(20, (2, 5))
actual = compute_elmo_embeddings(elmo, input_ids, mix.s, mix.gamma)
torch.testing.assert_close(actual, mix(elmo.features(input_ids)))

# %% [markdown]
# The original builds each word's input from its characters, where ours looks it up in a table. The
# recorded run trains a small ELMo, and compares its representations of *play* in four sentences: as
# a verb in two, and as a noun in the others.

# %% tags=["hide-input"]
PLAY_SENTENCES = {
    "men play": "two men play a game in the park",
    "girls play": "three girls play a song on the street",
    "in a play": "the actors are in a play on a stage",
    "watching a play": "people are watching a play in a theater",
}


@torch.no_grad()
def extract_play_features(bundle, line):
    """Return the features [layers, 2D] of the word "play" in `line`."""
    words = ["<eos>", *line.split(), "<eos>"]
    token_ids = torch.from_numpy(bundle.vocabulary.encode(words)).long()
    return bundle.model.features(token_ids[None])[:, 0, words.index("play")]


if chapter.scale != "toy":
    run = chapter.train_lm(english_words, preset="elmo", **WORD_SETTINGS, steps=lm_steps // 4)
    bundle = WordFolder.load(run.directory)
    features = [extract_play_features(bundle, line) for line in PLAY_SENTENCES.values()]
    unit_vectors = normalize(torch.stack(features, dim=1), dim=2)
    cosines = (unit_vectors @ unit_vectors.mT).tolist()
    chapter.record("ELMo", english_words, "train", experiment="uses", alike=cosines)

figure, panels = plots.create_figure(3, height=3.2)
labels = list(PLAY_SENTENCES)
for index, cosines in enumerate(chapter.recorded_rows("uses")["ELMo"]["alike"]):
    image = plots.plot_heatmap(panels[index], labels, 4 * [""] if index else labels, cosines)
    image.set_clim(0.7, 1)
    panels[index].set(title=f"layer {index}" if index else "embedding")
figure.colorbar(image, ax=panels, label="cosine similarity", shrink=0.8)
chapter.show(
    figure,
    "uses",
    "Recorded. Play has one embedding, but the layers tell the verb from the noun.",
    alt="Three 4 by 4 heatmaps. The first is uniform. In the other two, the two verbs are similar "
    "to each other, and so are the two nouns.",
)

# %% [markdown]
# ## Causal language models: GPT
#
# With ELMo, every task still needs a network of its own, trained from scratch. **GPT** (Radford et
# al. 2018) keeps the whole pre-trained network, puts a new output layer on it, and trains *all* of
# its parameters on the task. That second stage is **fine-tuning**.
#
# GPT is [chapter 5](05_transformer.py)'s decoder without the cross-attention, and is therefore
# called *decoder-only*. It is a **causal language model**: its attention mask lets position $t$ see
# only the positions up to $t$, and its loss is that of chapter 11,
#
# $$
# \mathcal{L} = -\sum_{t=1}^{T} \log p(y_t \mid y_{<t})
# $$
#
# One forward pass makes a prediction at every position, and the model can generate text. Today's
# large language models are pre-trained with this loss.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_gpt(),
    "gpt",
    "In GPT the labels are the input shifted by one, and the attention mask is triangular.",
    alt="Five input tokens pass through an embedding, causal Transformer layers and a softmax. "
    "Each position predicts the next token. Beside them is a lower-triangular attention mask.",
)

# %% [markdown]
# ## Masked language models: BERT
#
# To represent a word well, we want both sides of it at once, in every layer. But remove GPT's
# causal mask, and position $t$ can attend to position $t + 1$, which holds its label. The model
# would learn to copy. This is also why ELMo's two directions must stay apart.
#
# **BERT** (Devlin et al. 2019) removes the answer from the *input* instead. It is a
# **masked language model**. It selects a random set $M$ of positions, corrupts them to make
# $\tilde{y}$, and predicts the original tokens at those positions only:
#
# $$
# \mathcal{L} = -\sum_{t \in M} \log p(y_t \mid \tilde{y})
# $$
#
# The network is chapter 5's encoder, with bidirectional self-attention. Of the selected tokens, 80%
# become the special token `<mask>`, 10% become a random token, and 10% stay as they are. The reason
# for the last two is that no later task has `<mask>` in its input. If only masked positions ever
# had a loss, the model would have little cause to represent the others well. As it is, any token
# might be the one in question.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_bert(),
    "bert",
    "In BERT every position attends to every other, and only the selected ones have a label.",
    alt="Five input tokens, two of them masked, pass through bidirectional Transformer layers. The "
    "two masked positions predict dog and home. Beside them is a full attention mask.",
)

# %% [markdown]
# There are two costs. BERT selects 15% of the tokens, so a sentence gives about a seventh as many
# labels as it gives GPT; the library selects 25%, for the sake of short runs. And the model does
# not define a left-to-right probability, so it has no direct way to generate a sentence, and no
# perplexity. To score one, we mask each token in turn. The sum is the **pseudo-log-likelihood**,
# and it gives a **pseudo-perplexity**:
#
# $$
# \text{PLL}(y) = \sum_{t=1}^{T} \log p(y_t \mid y \text{ with } y_t \text{ masked}),
# \qquad \text{pseudo-perplexity} = \exp(-\text{PLL} / T)
# $$
#
# Each prediction has seen both sides, so this is an easier test than perplexity, and the two must
# not be compared.
#
# ### Build it: GPT and BERT
#
# The two models have the same layers. They differ in the attention mask, and in how the input is
# made from the labels.


# %%
def compute_logits(model, input_ids, is_causal):
    """Return the logits [T, V] for `input_ids` [T]."""
    attention_mask = torch.ones(len(input_ids), len(input_ids), dtype=torch.bool)
    if is_causal:
        attention_mask = attention_mask.tril()
    x = model.target_embedding(input_ids[None])  # [1, T, D], with the positional encoding
    for layer in model.layers:  # self-attention, then a feed-forward network
        x = layer(x, attention_mask)
    return model.norm(x[0]) @ model.head.weight.T


def compute_log_likelihood(model, labels):
    """GPT: one pass, whose input is `labels` [T] shifted right."""
    input_ids = torch.cat([torch.tensor([BOS]), labels[:-1]])
    return -cross_entropy(compute_logits(model, input_ids, is_causal=True), labels, reduction="sum")


def compute_pseudo_log_likelihood(model, labels):
    """BERT: T passes, each with one of `labels` [T] masked."""
    total = 0
    for t, label in enumerate(labels):
        input_ids = labels.clone()
        input_ids[t] = MASK
        total = total - cross_entropy(compute_logits(model, input_ids, is_causal=False)[t], label)
    return total


gpt = TransformerLM(TransformerLMSettings(width=16), vocab_size=30).eval()
bert = MaskedLM(MaskedLMSettings(width=16), vocab_size=30).eval()
sentence = [12, 17, 23, 11]
for model, compute_score in [(gpt, compute_log_likelihood), (bert, compute_pseudo_log_likelihood)]:
    expected = torch.tensor(score_texts(model, [sentence])[0].log_prob)
    torch.testing.assert_close(compute_score(model, torch.tensor([*sentence, EOS])), expected)

# %% [markdown]
# Training cannot afford $T$ passes, so it corrupts many positions at once. One uniform sample for
# each token decides both whether it is selected and what happens to it. Our random replacements
# come from elsewhere in the batch.


# %%
def corrupt_tokens(labels, probability):
    """Return BERT's input [N] for `labels` [N], and the mask [N] of positions that have a loss."""
    samples = torch.rand(len(labels)) / probability  # below 1 with that probability
    random_tokens = labels[torch.randperm(len(labels))]
    input_ids = torch.where(samples < 0.9, random_tokens, labels)  # from 0.9 to 1: unchanged
    input_ids[samples < 0.8] = MASK
    return input_ids, samples < 1


labels = torch.randint(10, 30, (200,))
torch.manual_seed(chapter.seed)
input_ids, is_selected = corrupt_tokens(labels, probability=0.25)
torch.manual_seed(chapter.seed)
expected = mask_tokens(TranslationBatch.collate(labels[None].numpy(), labels[None].numpy()))
torch.testing.assert_close(input_ids, expected.decoder_input_ids[0])
torch.testing.assert_close(labels[is_selected], expected.labels)

# %% [markdown]
# In transformers, these models are `GPT2LMHeadModel` and `BertForMaskedLM`, and the corruption is
# `DataCollatorForLanguageModeling`. In fairseq it is the task `masked_lm`. The original BERT has a
# second loss, on whether two sentences are consecutive, which the library leaves out.
#
# We now pre-train a masked language model on the German text. The recorded one fills gaps like
# this:

# %% tags=["hide-input"]
unaligned = replace(corpus, train=list(zip(german, english, strict=False)), valid=corpus.valid[:2])
subwords = chapter.train(
    unaligned, vocab_size=vocab_size, subword_type="bpe", width=8, steps=1
).directory  # a run of one step, only for its joint vocabulary
LM_SPECS = {
    "source_lm": (build_texts(german, 0), "masked-lm", lm_steps),
    "target_lm": (build_texts(english, 1), "transformer-lm", lm_steps // 2),
}


def pretrain_lm(role, **overrides):
    """Return the directory of the language model `role`, a key of `LM_SPECS`."""
    texts, preset, steps = LM_SPECS[role]
    settings = model_settings | {"subwords": subwords, "layers": layer_count, "steps": steps}
    return chapter.train_lm(texts, preset=preset, **settings | overrides).directory


source_lm = pretrain_lm("source_lm")
bundle = ModelBundle.load(source_lm)
masked_lm, tokenizer = bundle.model, bundle.text.tokenizer
translator_settings = model_settings | {
    "encoder_layers": layer_count,
    "decoder_layers": layer_count,
}
CLOZE_CONTEXTS = [
    ("Ein Mann", "auf einer Bank."),
    ("Ein", "läuft über die Wiese."),
    ("Die Frau trägt", "Hut."),
]
if chapter.scale != "toy":
    for before, after in CLOZE_CONTEXTS:
        left_ids, right_ids = tokenizer.encode([before, after])
        hidden = masked_lm.extract_features(torch.tensor([[*left_ids, MASK, *right_ids, EOS]]))
        top_ids = masked_lm.head(hidden[0, len(left_ids)]).topk(3).indices.tolist()
        predictions = ", ".join(tokenizer.decode([token_id]) for token_id in top_ids)
        chapter.record_samples([{"gap": f"{before} ... {after}", "guesses": predictions}])
table(chapter.recorded()["samples"], "Recorded: the masked model's three likeliest tokens.")

# %% [markdown]
# The second gap follows *Ein*, after which almost any noun could come. It is the *right* context
# that narrows it to things that run. In the third, *einen* has the gender of the noun after it and
# the case that the verb before it demands.
#
# ## Fine-tuning for translation
#
# A masked model suits an encoder, which sees its whole input, and a causal model suits a decoder.
# So the obvious transfer is by initialization: copy the source language's BERT into the encoder and
# the target's GPT into the decoder, and fine-tune on the pairs. All three must share a vocabulary.
# Cross-attention has no counterpart in a language model, and starts from random values. In
# transformers this is `EncoderDecoderModel.from_encoder_decoder_pretrained`.
#
# Nothing in the translation loss asks the parameters to keep what they knew. When training on a new
# task destroys the ability to do an old one, it is called **catastrophic forgetting**.
#
# ## APT: fusion and distillation
#
# **APT** (Weng et al. 2020) keeps both language models frozen, so that neither can forget. We could
# read only the paper's abstract, so what follows is *our reading* of it, and its equations are
# unverified.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_apt(),
    "apt",
    "APT adds a source language model's states to the encoder, and uses a target one as a teacher.",
    alt="Left, a frozen source language model feeds adapters, then attention over its layers, "
    "whose gated output is added to each encoder layer. Right, the decoder is compared with a "
    "frozen target language model by squared error and KL divergence.",
)

# %% [markdown]
# ### Dynamic fusion in the encoder
#
# **Dynamic fusion** is ELMo's mix, with weights that depend on the sentence. The output $P_l$ of
# each pre-trained layer passes through an **adapter** $G_l$, a small trainable network that
# converts it for the task. Let $x$ be the output of an encoder layer, $r$ its layer normalization,
# and let a bar denote the mean over the sentence's positions $i$:
#
# $$
# \begin{aligned}
# A_l &= G_l(\text{LN}(P_l)), &
# \alpha &= \text{softmax}_l \, f_{\text{score}}(\bar{A}_l \odot \bar{r}), &
# C &= \textstyle\sum_l \alpha_l A_l \\
# \gamma_i &= \sigma \big( f_{\text{gate}}(r_i \odot C_i) \big), &
# x_i &\leftarrow x_i + \gamma_i \, C_i
# \end{aligned}
# $$
#
# Each $f$ is a two-layer perceptron with one output. The weights $\alpha$ choose *which layers* to
# use, once for the sentence, and the gate $\gamma_i$ chooses *how much* each token takes. The
# adapters' last layers start at zero, so training begins from a plain Transformer.
#
# ### Knowledge distillation in the decoder
#
# In the decoder, APT uses knowledge distillation, as in [chapter 9](09_distillation.py). The target
# language model is the teacher. At each position $t$, the decoder's distribution $p_t$ is pulled
# towards the teacher's $q_t$, and its hidden state $s_t$, through a learnt projection $W$, towards
# the teacher's $h_t$:
#
# $$
# \mathcal{L} = \mathcal{L}_{\text{CE}} + \beta \sum_t \text{KL}(q_t \,\|\, p_t) +
# \eta \sum_t \frac{1}{D} \big\lVert \text{LN}(W s_t) - \text{LN}(h_t) \big\rVert^2
# $$
#
# The settings `word_weight` and `state_weight` are $\beta$ and $\eta$, both 0.5. After training,
# this teacher is discarded, whereas the source model must run on every sentence that we translate.
#
# ### Build it: fusion and the two losses


# %%
def fuse_states(fusion, x, adapted_states):
    """Return one sentence's `x` [S, D], plus a gated mix of `adapted_states` [L, S, D]."""
    r = layer_norm(x, x.shape[1:])
    alpha = fusion.score(adapted_states.mean(dim=1) * r.mean(dim=0)).softmax(dim=0)  # [L, 1]
    context = (alpha[:, None] * adapted_states).sum(dim=0)  # C [S, D]
    gamma = fusion.gate(r * context).sigmoid()  # [S, 1]
    return x + gamma * context


fusion = FusionLayer(width=8)
x, adapted_states = torch.randn(5, 8), torch.randn(3, 5, 8)  # S = 5, L = 3
expected = fusion(x[None], adapted_states[:, None], torch.ones(1, 5, dtype=torch.bool))[0]
torch.testing.assert_close(fuse_states(fusion, x, adapted_states), expected)

student_logits, teacher_logits = torch.randn(2, 6, 30)  # each [T, V]
log_p, log_q = student_logits.log_softmax(dim=1), teacher_logits.log_softmax(dim=1)
word_loss = (log_q.exp() * (log_q - log_p)).sum()
student, teacher = Prediction.from_logits(student_logits), Prediction.from_logits(teacher_logits)
torch.testing.assert_close(word_loss, distillation_loss(student, teacher))

projected_states, teacher_states = torch.randn(2, 6, 8)  # W s and h, each [T, D]
state_loss = (
    layer_norm(projected_states, [8]) - layer_norm(teacher_states, [8])
).square().sum() / 8
torch.testing.assert_close(state_loss, hidden_state_mse_loss(projected_states, teacher_states))

# %% [markdown]
# The library's [`APT`](../nmt_core/models/apt.py) has one such fusion after each encoder layer, and
# leaves padding out of the means.
#
# ### Shallow fusion and deep fusion
#
# Distillation is not the only way to bring a language model into the decoder. A causal model needs
# only the tokens generated so far, so it can run beside the decoder during the search. Gulcehre et
# al. (2015) proposed two ways. **Shallow fusion** trains nothing, and scores each candidate token
# with both models, with a weight $\lambda$ tuned on the validation set:
#
# $$
# \text{score}(y_t) = \log p(y_t \mid y_{<t}, x) + \lambda \log p_{\text{LM}}(y_t \mid y_{<t})
# $$
#
# **Deep fusion** instead concatenates the language model's gated hidden state to the decoder's, and
# fine-tunes the output layer on both. In fairseq, shallow fusion is `--lm-path` with `--lm-weight`.
# The library has neither, and we have not tried them, so nothing below counts against fusion in the
# decoder. [Chapter 16](16_reranking.py) does something close to shallow fusion, by rescoring
# finished translations with a language model.
#
# ## Experiment: catastrophic forgetting
#
# We train two translation models from our masked language model, one by fine-tuning and one by
# fusion. Then we take the language model's layers back out of each, put them under the original
# embeddings and output layer, and measure the pseudo-perplexity of held-out German.
#
# **Predict before you read on.** Fine-tuning shows the encoder nothing but correct German. Will it
# get better or worse at filling gaps in German?

# %%
held_out_ids = tokenizer.encode([source for source, _ in corpus.valid[:200]])


def compute_pseudo_perplexity(layers):
    """Return the pseudo-perplexity of the masked LM, with the parameters of `layers`."""
    model = copy.deepcopy(masked_lm)
    model.layers.load_state_dict(layers.state_dict())
    log_probs, token_counts = zip(*score_texts(model, held_out_ids), strict=True)
    return math.exp(-sum(log_probs) / sum(token_counts))


fine_tuned = chapter.train(corpus, **translator_settings, source_lm=source_lm)
fused = chapter.train(corpus, **translator_settings, source_lm=source_lm, preset="apt")
scores = {
    "pre-trained": compute_pseudo_perplexity(masked_lm.layers),
    "after fine-tuning": compute_pseudo_perplexity(fine_tuned.translator("cpu").model.encoder),
    "after fusion": compute_pseudo_perplexity(fused.translator("cpu").model.source_lm.layers),
}
table(
    [{name: f"{score:.1f}" for name, score in scores.items()}], "Computed here: pseudo-perplexity."
)
assert scores["after fine-tuning"] > 1.5 * scores["pre-trained"]
assert math.isclose(scores["after fusion"], scores["pre-trained"], rel_tol=1e-4)

# %% [markdown]
# Fine-tuning makes it much worse, for no gap is ever filled in translation. The frozen copy is of
# course unchanged. The measure is harsh, since the fine-tuned layers have adapted to new embeddings
# and we give them the old ones. The usual advice is to fine-tune with a lower learning rate, so the
# recorded run tries that on real text.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    baseline = chapter.train(corpus, **translator_settings, subwords=subwords)
    default_lr = baseline.record["settings"]["learning_rate"]
    runs = {
        str(scale): chapter.train(
            corpus, **translator_settings, source_lm=source_lm, learning_rate=scale * default_lr
        )
        for scale in (0.1, 0.3)
    }
    chapter.record("frozen", corpus, "valid", experiment="before", gaps=scores["pre-trained"])
    for name, run in (runs | {"1": fine_tuned}).items():
        score = compute_pseudo_perplexity(run.translator("cpu").model.encoder)
        bleu = run.record["result"]["bleu"]
        chapter.record(name, corpus, "valid", experiment="forgetting", gaps=score, greedy=bleu)

figure, (left, right) = plots.create_figure(2, height=2.6)
rows = chapter.recorded_rows("forgetting")
for axes, key, label in [(left, "gaps", "pseudo-perplexity"), (right, "greedy", "validation BLEU")]:
    axes.plot(list(rows), [row[key] for row in rows.values()], "o-")
    axes.set(xlabel="learning rate, relative to the default", ylabel=label)
pretrained_score = chapter.recorded_rows("before")["frozen"]["gaps"]
left.axhline(pretrained_score, color=plots.GREY, linestyle=":", label="pre-trained")
left.legend()
chapter.show(
    figure,
    "forgetting",
    "Recorded. The learning rate that translates best forgets most.",
    alt="As the learning rate rises from 0.1 to 1 times the default, pseudo-perplexity rises from "
    "108 to 916, against 19 before fine-tuning, and BLEU rises from 4 to 22.",
)

# %% [markdown]
# A lower learning rate does keep more. But it applies to the decoder and the cross-attention too,
# which are new, and in 500 updates at that rate they do not learn to translate. We did not try a
# separate rate for the pre-trained parameters. Whether forgetting *matters* is another question: we
# want translations, not filled gaps.
#
# ## Experiment: fine-tuning against APT
#
# The toy models are too small to tell the methods apart, so this comparison is recorded. It has
# 2,000 pairs of Multi30k, and every translation model trains for 500 updates.
#
# Fusion adds parameters, and a teacher acts as a regularizer. Either might help even if the
# language models knew nothing. So we add a **control**, a system that has everything but the
# ingredient under test: the whole of APT, with two language models that were never trained.
#
# **Predict before you read on.** The target's language model has never seen the source. Can it
# teach a translation model anything?

# %% tags=["hide-input"]
if chapter.scale != "toy":
    trained_lms = {role: pretrain_lm(role) for role in LM_SPECS}
    untrained_lms = {role: pretrain_lm(role, steps=1, learning_rate=1e-9) for role in LM_SPECS}
    systems = {
        "baseline": {"subwords": subwords},
        "initialise the encoder": {"source_lm": source_lm},
        "initialise both": trained_lms,
        "fusion": {"preset": "apt", "source_lm": source_lm},
        "distillation": {"preset": "apt", "target_lm": trained_lms["target_lm"]},
        "APT": {"preset": "apt"} | trained_lms,
        "APT, untrained models": {"preset": "apt"} | untrained_lms,
    }
    runs = {
        name: chapter.train(corpus, **translator_settings | overrides)
        for name, overrides in systems.items()
    }
    chapter.show_scores(chapter.evaluate("ways", runs, corpus))

figure, axes = plots.create_figure(height=2.6)
plots.plot_bleu_deltas(axes, chapter.recorded_rows("ways"))
chapter.show(
    figure,
    "ways",
    "Recorded. Initialization and fusion help. Distillation and the control do not.",
    alt="BLEU differences from the baseline: +2 for initializing the encoder, about +3 for "
    "initializing both, for fusion and for APT, and zero for distillation and for the control.",
)
chapter.show_recorded_scores("ways", "parameters", "seconds")

# %% [markdown]
# APT gains about three BLEU and its control gains nothing, so the gain comes from pre-training and
# not from added parameters. Fusion alone accounts for it. But initializing both halves gets just as
# far, for all that it forgets, and with no second model to run at test time. We do not find the
# advantage over fine-tuning that the paper reports. With the source model alone, fusion is ahead of
# initialization by over a point, on one seed.
#
# Distillation does not help us, and lowers chrF. A teacher that cannot see the source may pull
# towards words that are fluent, whether or not they are right. But our teacher is weak, and we did
# not tune $\beta$ or $\eta$, so the run does not show that it cannot help.
#
# ## Embeddings for unseen subwords
#
# Our vocabulary comes from all the text, so many of its German subwords never occur in the pairs,
# and the baseline's embeddings of them are untrained. Skip-gram has vectors $g_w$ for those
# subwords, but in a space of its own. So we learn a linear map $G$ to the translation model's
# embeddings $e_w$, on the subwords that both know, and apply it to the rest. A second map $G'$ must
# reconstruct the vector, which discourages $G$ from discarding what only the unseen subwords need:
#
# $$
# \mathcal{L} = \operatorname*{mean}_{w \text{ seen}} \lVert G g_w - e_w \rVert^2 +
# \operatorname*{mean}_{\text{all } w} \lVert G' G g_w - g_w \rVert^2
# $$
#
# Wu et al. (2019) did this for question answering. They also replace the first term with an
# adversarial one. A critic $f$ learns to maximize
# $\text{mean} \, f(e_w) - \text{mean} \, f(G g_w)$, and $G$ to minimize it, until mapped vectors
# cannot be told from real embeddings.
#
# The first term alone is a least-squares problem, and the library starts from its solution. If the
# two spaces really differ by a linear map, 30 seen words are enough to recover 10 unseen ones
# exactly:

# %%
word_vectors = torch.randn(40, 4)  # g
embeddings = word_vectors @ torch.randn(4, 6)  # e
is_seen = torch.arange(40) < 30
mapping = torch.linalg.lstsq(word_vectors[is_seen], embeddings[is_seen]).solution  # G, transposed
torch.testing.assert_close(word_vectors[~is_seen] @ mapping, embeddings[~is_seen])

pairs = EmbeddingPairs(word_vectors, embeddings, is_seen)
mapper = EmbeddingMapper(pairs, mse_weight=1.0, adversarial_weight=0.0)
torch.testing.assert_close(mapping.T, mapper.generator.weight)


# %% tags=["hide-input"]
def segment_line(line):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode([line])[0]))


if chapter.scale != "toy":
    subword_vectors = chapter.train_lm(
        build_texts(german, 0, segment_line), preset="skip-gram", **WORD_SETTINGS, steps=lm_steps
    ).directory
    train_lines = [line for pair in corpus.train for line in pair]
    seen_ids = {token_id for ids in tokenizer.encode(train_lines) for token_id in ids}
    test_pairs = [pair for pair in corpus.test if set(tokenizer.encode(pair[:1])[0]) - seen_ids]
    systems = {"untrained rows": baseline.translator()}
    for name, weights in {"squared error": {}, "critic": {"fit": 0.0, "adversarial": 1.0}}.items():
        output_directory = chapter.runs / "adopted" / f"{name} {chapter.ranks.rank}"
        shutil.rmtree(output_directory, ignore_errors=True)
        adopt_words(baseline.directory, subword_vectors, output_directory, **weights)
        systems[name] = Translator.load(output_directory)
    chapter.evaluate(
        "unseen",
        systems,
        replace(corpus, test=test_pairs),
        loss={name: mean_loss(translator, test_pairs) for name, translator in systems.items()},
        sentences=dict.fromkeys(systems, len(test_pairs)),
    )
chapter.show_recorded_scores("unseen", "loss", "sentences")

# %% [markdown]
# Real spaces are not so obliging. Still, on the third of the test sentences that hold an unseen
# subword, the map gains over one BLEU, with no further training of the translation model. The
# critic does no better than the squared error. What this can mend is a rare source word that is
# *like* a known one. The decoder still cannot generate a word that it has never been trained on.
#
# ## Scale up
#
# `--scale full` uses models of the base Transformer's size on IWSLT14, with most of its pairs split
# up into monolingual text. We have not run it. On your own files, with a `shape.toml` that sets
# `width`, `feed_forward` and `positions`:
#
# ```bash
# nmt train --train pairs.de pairs.en --out plain
# nmt lm train --preset masked-lm --train text.de --subwords plain --config shape.toml --out de
# nmt lm train --preset transformer-lm --train text.en --subwords plain --config shape.toml --out en
# nmt train --train pairs.de pairs.en --source-lm de --target-lm en --out fine-tuned
# nmt train --train pairs.de pairs.en --source-lm de --target-lm en --preset apt --out fused
# ```
#
# ## Limits
#
# Our language models are no larger than the translation model, and trained for minutes at most.
# Their training time is not counted in the table, and the baseline got no extra updates to match
# it. Each system is one seed. The German text describes the same images as the training pairs,
# which flatters the transfer. We measured one size of parallel corpus, and a tiny one: the more
# pairs there are, the less a language model has to add. With this much target text, the
# back-translation of [chapter 14](14_back_translation.py) is the rival to beat.
#
# ## Summary
#
# - Pre-training makes its labels by hiding words, so it needs only monolingual text.
# - Word2vec gives one vector for each word. ELMo, GPT and BERT give one for each occurrence.
# - GPT hides the answer with its attention mask, and suits a decoder. BERT hides it in the input,
#   and suits an encoder.
# - Fine-tuning is simple, forgets, and here worked as well as APT. A frozen model cannot forget,
#   and costs time.
# - Control for added parameters with a language model that was never trained.
#
# ## Exercises
#
# 1. **Pencil.** The context vectors $u$ start at zero. What is skip-gram's first loss, with
#    $k = 5$?
# 2. **A leak.** Show that a masked model's hidden state at a token changes with that token, unless
#    it is masked. Why would it be a useless teacher if it saw the unmasked target?
# 3. **Silent adapters.** Show that a new APT model computes just what a plain Transformer does.
# 4. **Shallow fusion.** For two tokens, the translation model gives 0.6 and 0.4, and the language
#    model 0.1 and 0.4. Above which $\lambda$ does the second token win?
# 5. **Open.** What would go wrong if we fused a *masked* model of the target into the decoder?
#
# Worked answers are in the [solutions](solutions/13_pretraining.py).
#
# ## Reading
#
# - Mikolov, Sutskever, Chen, Corrado and Dean (2013), [*Distributed Representations of Words and
#   Phrases and their Compositionality*](https://arxiv.org/abs/1310.4546). Negative sampling and
#   subsampling.
# - Peters et al. (2018), [*Deep Contextualized Word
#   Representations*](https://arxiv.org/abs/1802.05365). ELMo, and what its layers encode.
# - Radford, Narasimhan, Salimans and Sutskever (2018), *Improving Language Understanding by
#   Generative Pre-Training*. The first GPT.
# - Devlin, Chang, Lee and Toutanova (2019), [*BERT*](https://arxiv.org/abs/1810.04805). The masked
#   language model.
# - Gulcehre et al. (2015), [*On Using Monolingual Corpora in Neural Machine
#   Translation*](https://arxiv.org/abs/1503.03535). Shallow and deep fusion.
# - Weng, Yu, Huang, Cheng and Luo (2020), [*Acquiring Knowledge from Pre-trained Model to Neural
#   Machine Translation*](https://arxiv.org/abs/1912.01774). APT, against which to check our
#   reading.
# - Wu et al. (2019), *Learning Representation Mapping for Relation Detection in Knowledge Base
#   Question Answering*. The map between embedding spaces.
