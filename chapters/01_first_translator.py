# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A first translator
#
# **Can a program learn to translate from examples alone, with no dictionary and no grammar?**
#
# By the end of this chapter you will be able to:
#
# - write translation as a product of next-token probabilities, and derive a loss from it;
# - write the loop that trains a translation model, and the search that translates with it;
# - tell learning from memorising, and find where a trained model breaks.
#
# You need Python and a little PyTorch: tensors, modules and gradients. The network itself, a
# Transformer, stays closed until [chapter 5](05_transformer.py). This chapter is about everything
# around it, which will stay the same for the whole course.
#
# Every chapter runs at three scales, which differ only in configuration. `toy` takes about a minute
# and works offline. It uses English and German from a small grammar that we wrote, so its scores
# are synthetic: good for seeing a mechanism work, and no evidence about real text. `laptop` uses
# real sentences. It takes about five minutes here, and up to three hours in later chapters. `full`
# needs a GPU. The prose describes the toy run, and a real run is recorded near the end.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import batched

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from nmt_core import compare, score
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import BOS, EOS, PAD, SentencePieceTokenizer
from nmt_core.data.toy import corpus as toy
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.trainer import Trainer

chapter = Chapter("01_first_translator", SCALE)
corpus_name, settings = chapter.plan(
    toy=("toy", {"steps": 240, "width": 64, "subword_type": "bpe", "valid_every": 48}),
    laptop=("multi30k", {"steps": 1500, "valid_every": 150}),
    full=("iwslt14-de-en", {"preset": "iwslt14"}),
    runs=2,
)
corpus = chapter.corpus(corpus_name, "en", "de")
if chapter.scale == "toy":  # fewer held-out pairs make a faster run
    corpus = replace(corpus, valid=corpus.valid[:50], test=corpus.test[:200])
print(corpus)
table([{"English": en, "German": de} for en, de in corpus.train if len(en) < 50][:4])

# %% [markdown]
# A **parallel corpus** is a list of sentences with their translations, and it is all that we get.
# The sentence to be translated is the **source**, and its translation is the **target**. The corpus
# comes in three parts. The model learns from the **training set**. We make our decisions, such as
# when to stop, on the **validation set**. The **test set** is kept for the final measurement,
# because a score on sentences that shaped the system would flatter it.
#
# ## Where a dictionary fails
#
# Before reaching for a network, try the obvious. If "lamp" and "Lampe" keep turning up in the same
# pairs, and rarely apart, they probably mean the same. Let $n(e)$ be the number of pairs that hold
# the English word $e$, $n(g)$ the number that hold the German word $g$, and $n(e, g)$ the number
# that hold both. We give each $e$ the $g$ with the highest Dice coefficient,
#
# $$
# \operatorname{Dice}(e, g) = \frac{2 \, n(e, g)}{n(e) + n(g)}
# $$
#
# and translate word by word. The coefficient is 1 for two words that never occur apart. Its
# denominator keeps a word such as *die*, which occurs beside everything, from winning every time.


# %%
def split_words(sentence):
    return sentence.replace(",", " ,").replace(".", " .").split()


english_counts, german_counts, joint_counts = Counter(), Counter(), defaultdict(Counter)
for english, german in corpus.train:
    english_words = sorted(set(split_words(english)) - {",", "."})
    german_words = sorted(set(split_words(german)) - {",", "."})
    english_counts.update(english_words)
    german_counts.update(german_words)
    for word in english_words:
        joint_counts[word].update(german_words)

dictionary = {}
for word, counts in joint_counts.items():
    dice = {g: 2 * count / (english_counts[word] + german_counts[g]) for g, count in counts.items()}
    dictionary[word] = max(dice, key=dice.get)


def translate_word_by_word(sentence):
    german = " ".join(dictionary.get(word, word) for word in split_words(sentence))
    return german.replace(" ,", ",").replace(" .", ".")


SENTENCE = "The woman knows that the child bought a red lamp."
REFERENCE = "Die Frau weiß, dass das Kind eine rote Lampe gekauft hat."
print("dictionary:", translate_word_by_word(SENTENCE))
print("correct:   ", REFERENCE)

# %% [markdown]
# Counting finds the nouns, and yet the result is not German. "The" must become *die* for the woman
# and *das* for the child, but a dictionary cannot look at the noun. Nor do words keep their order:

# %% tags=["hide-input"]
links = [(0, 0), (1, 1), (2, 2), (3, 4), (4, 5), (5, 6), (7, 7), (8, 8), (9, 9), (10, 12)]
links += [(6, 10), (6, 11)]  # bought: gekauft hat
chapter.show(
    plots.plot_alignment(split_words(SENTENCE), split_words(REFERENCE), links),
    "alignment",
    "Translation is not substitution: 'bought' becomes two words, and both move to the end.",
    alt="Lines join English words to German ones. The two from 'bought' cross three others.",
)

# %% [markdown]
# We could add a rule for articles and another for verbs, and then rules for their exceptions.
# Instead we will pose one question so general that agreement and word order are both part of its
# answer.
#
# ## Translation as next-token prediction
#
# Suppose that you have read the English and have written *Die Frau weiß, dass das Kind eine*. What
# comes next? Nearly certainly *rote*. You used the source to know what is still unsaid, and your
# own words so far to know which form fits. There are endlessly many German sentences, but this
# small question has a finite list of answers, and every training pair holds a dozen worked examples
# of it.
#
# So we build a model that answers only this question, with a probability for every word, and call
# it again and again until it predicts "end". A model whose own outputs become its next inputs is
# **autoregressive**. Say that for "Good morning" it gives:
#
# | Target so far | Next word | Probability |
# |---|---|---|
# | (nothing) | Guten | 0.5 |
# | Guten | Morgen | 0.8 |
# | Guten Morgen | (end) | 0.9 |
#
# Then it gives the whole translation the probability 0.5 × 0.8 × 0.9 = 0.36. To train the model is
# to raise that number for the pairs in the corpus. To translate is to search for a sentence whose
# number is high.
#
# One adjustment: no list of words is ever complete, so frequent words stay whole and rare ones are
# spelt from pieces, as [chapter 2](02_text_to_tokens.py) explains. Either is a **token**. The list
# of all V tokens is the **vocabulary**, and the network receives each token as its index in that
# list, its id. Two special tokens mark the beginning and the end of a sentence: **BOS**, written
# `<s>`, and **EOS**, written `</s>`. EOS is predicted like any other token, and that is how the
# model decides the length of its translation.
#
# ## The encoder-decoder
#
# A model that maps one sequence to another, of any length, is a **sequence-to-sequence** (seq2seq)
# model. Ours has two halves. The **encoder** turns the source into vectors. The **decoder**
# combines those with the target so far, and produces one vector for each target position, from
# which the next token is predicted.
#
# Shapes use one alphabet throughout the course: B is the number of sentences that are processed at
# once, a **batch**; S and T are the source and target lengths; and D is the width of the vectors.
# Follow the diagram upwards, from the token ids to the loss.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_encoder_decoder(),
    "encoder-decoder",
    "The decoder's input and its labels are the same sentence, one position apart.",
    alt="An encoder turns 'ein Hund läuft' into a context vector. A decoder receives it and "
    "'<s> a dog runs', and its softmax is scored by cross-entropy against 'a dog runs </s>'.",
)

# %% [markdown]
# Each id first selects a row of a table, its **embedding**: D numbers that stand for the token. The
# layers above compute further vectors from these, the **hidden states**, marked $h$ in the encoder
# and $s$ in the decoder. The diagram shows the simplest design, in which the source reaches the
# decoder as a single vector $c$. Our Transformer lets the decoder use all S encoder states, but its
# inputs, outputs and loss are exactly the ones drawn.
#
# The embeddings and the matrices of the layers start as random numbers, and training adjusts them.
# They are the model's **parameters**, or weights, and we write $\theta$ for all of them. Numbers
# that we choose and training does not, such as D or the number of layers, are **hyperparameters**.
#
# ## Softmax, log-likelihood and cross-entropy
#
# ### The chain rule
#
# Let $x$ be the source tokens (`source` in the code) and $y_1, \dots, y_T$ the target tokens
# (`labels`), of which the last is EOS. Write $y_{<t}$ for the tokens before position $t$
# (`decoder_input_ids`). The table for "Good morning" was the chain rule of probability, which is
# exact and assumes nothing about language:
#
# $$
# p_\theta(y \mid x) = \prod_{t=1}^{T} p_\theta(y_t \mid y_{<t}, x)
# $$
#
# ### Logits and the softmax
#
# The decoder's hidden state $s_t$ (`hidden`) has D entries, and we need V probabilities. The output
# layer, which the code calls `head`, has a matrix $W$ with one row for each token, and a bias $b$.
# It gives each token a score, its **logit**, which is high if the token's row points the same way
# as $s_t$. Logits can be any real numbers. The **softmax** makes them positive, by exponentiating,
# and then divides by their sum:
#
# $$
# z_t = W s_t + b, \qquad
# p_\theta(v \mid y_{<t}, x) = \frac{\exp z_{t,v}}{\sum_{u=1}^{V} \exp z_{t,u}}
# $$
#
# Here $z_{t,v}$ (`logits`) is the logit of token $v$ at position $t$. With three tokens and the
# logits 2, 1 and 0, the exponentials are 7.39, 2.72 and 1. Their sum is 11.11, so the probabilities
# are 0.67, 0.24 and 0.09. Adding 100 to every logit would change nothing: only the differences
# matter.
#
# ### The loss
#
# Good parameters make the translations in the corpus probable. Products of many small numbers
# underflow, so we take the logarithm, which turns the product into a sum. The log-probability of
# the data, as a function of $\theta$, is the **log-likelihood**. By convention we minimise, so the
# **loss** is the negative log-likelihood (NLL), averaged over the $N$ target tokens of a batch:
#
# $$
# L(\theta) = -\frac{1}{N} \sum_{(x, y)} \sum_{t=1}^{T} \log p_\theta(y_t \mid y_{<t}, x)
# $$
#
# Logarithms are natural, and the unit is the nat. For "Guten Morgen" the loss is
# $-\frac{1}{3} \log 0.36 \approx 0.34$ nats per token. It punishes confident mistakes hardest: a
# correct token with probability 0.5 costs 0.69, and one with probability 0.001 costs 6.9.
#
# This loss has a second name. The **cross-entropy** of a prediction $p$ against a desired
# distribution $q$ is
#
# $$
# H(q, p) = -\sum_{v=1}^{V} q(v) \log p(v)
# $$
#
# If $q$ is 1 on the correct token and 0 elsewhere, only $-\log p(y_t)$ is left. So "cross-entropy",
# "NLL" and "maximum-likelihood training" all describe the same computation. Later chapters change
# $q$, and keep the rest.
#
# Nats are hard to picture, so papers often report the **perplexity**:
#
# $$
# \text{PPL} = \exp L
# $$
#
# A model that chooses evenly among $k$ tokens has loss $\log k$ and perplexity $k$. So perplexity
# is the effective number of choices at each step: V for a model that knows nothing, 1 for one that
# is always sure and right, and 1.4 for "Guten Morgen".
#
# ### The gradient
#
# Why does lowering this loss teach anything? Its derivative with respect to a logit is the
# prediction minus the desired value:
#
# $$
# \frac{\partial H(q, p)}{\partial z_v} = p(v) - q(v)
# $$
#
# Moving against the gradient therefore raises the correct token's logit, and lowers every other in
# proportion to the probability that it took. Let us check all of this on the three logits above,
# supposing that the second token is correct.

# %%
logits = torch.tensor([2.0, 1.0, 0.0], requires_grad=True)
probs = logits.exp() / logits.exp().sum()
loss = -probs[1].log()
loss.backward()
print("probabilities", probs.detach(), "gradient", logits.grad)
print(f"loss {loss.item():.2f}, perplexity {loss.exp().item():.2f}")

torch.testing.assert_close(loss, cross_entropy(logits, torch.tensor(1)))
torch.testing.assert_close(logits.grad, probs - torch.tensor([0.0, 1.0, 0.0]))

# %% [markdown]
# Notice that PyTorch's `cross_entropy` takes logits, and applies the softmax itself. Passing it
# probabilities is a common mistake, and raises no error.
#
# ## Build it: a training loop
#
# ### Teacher forcing
#
# In training, the decoder is always given the true tokens so far, whatever it would have predicted.
# This is **teacher forcing**. It is what the loss asks for, since $y_{<t}$ there comes from the
# corpus. It is also fast: every input is known in advance, so one pass through the network makes
# all T predictions. The decoder's input is just the labels, shifted right by one position to make
# room for BOS.
#
# Sentences differ in length and tensors are rectangular, so we fill the short rows with a third
# special token, `PAD`. This section uses the toy corpus at every scale.

# %%
toy_pairs = toy.pairs(3000)
lines = [line for pair in toy_pairs for line in pair]
tokenizer = SentencePieceTokenizer.train(lines, vocab_size=1200, model_type="bpe")


def encode_lines(lines):
    return [[*ids, EOS] for ids in tokenizer.encode(lines)]


def pad_rows(rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD)


def build_batch(pairs):
    """Return `source` [B, S], `decoder_input_ids` [B, T] and `labels` [B, T] for `pairs`."""
    english, german = zip(*pairs, strict=True)
    source, labels = pad_rows(encode_lines(english)), pad_rows(encode_lines(german))
    bos_column = torch.full((len(pairs), 1), BOS)
    return source, torch.cat([bos_column, labels[:, :-1]], dim=1), labels


_, decoder_input_ids, labels = build_batch([("The man buys a car.", "Der Mann kauft ein Auto.")])
for row_name, ids in [("input", decoder_input_ids), ("label", labels)]:
    print(row_name, *(f"{token:>7}" for token in tokenizer.convert_ids_to_tokens(ids[0].tolist())))

# %% [markdown]
# Each column is one exercise: given the inputs up to here, predict the label below. The mark ▁ is
# the space before a word. Every label is also the next column's input, so a decoder that could look
# to its right would simply copy. Ours is built so that position $t$ depends only on the inputs up
# to $t$.
#
# ### The loss in code
#
# Now we create a small Transformer, and write the equations for $z_t$ and $L$. Padding is not part
# of any sentence, so it counts neither in the sum nor in $N$.


# %%
def compute_logits(model, source, decoder_input_ids):
    hidden = model(source, decoder_input_ids)  # [B, T, D]
    return hidden @ model.head.weight.T + model.head.bias  # [B, T, V]


def compute_loss(model, pairs):
    """Return the cross-entropy of `pairs` under teacher forcing, in nats per target token."""
    source, decoder_input_ids, labels = build_batch(pairs)
    log_probs = compute_logits(model, source, decoder_input_ids).log_softmax(dim=-1)  # [B, T, V]
    label_log_probs = log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)  # [B, T]
    return -label_log_probs[labels != PAD].mean()


hyperparameters = TransformerSettings(
    width=64, feed_forward=128, encoder_layers=1, decoder_layers=1, dropout=0.0, position_scale=2.0
)
torch.manual_seed(chapter.seed)
model = Transformer(hyperparameters, vocab_size=len(tokenizer))
sample_pairs = toy_pairs[:16]
initial_loss = compute_loss(model, sample_pairs)
print(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters")
print(f"loss {initial_loss.item():.2f}, log V = {math.log(len(tokenizer)):.2f}")

source, _, labels = build_batch(sample_pairs)
library_batch = TranslationBatch.collate(source.numpy(), labels.numpy())
library_loss = CrossEntropy()(model, library_batch)  # the sum over the N tokens
torch.testing.assert_close(initial_loss, library_loss / library_batch.tokens)

# %% [markdown]
# Our loss equals the library's. It is also close to $\log V$, as it should be for a model that has
# learnt nothing. Make this check whenever you write a model: a first loss far from $\log V$ points
# to a bug or a bad initialization.
#
# ### Gradient descent
#
# The gradient $\nabla_\theta L$ says, for each parameter, how the loss would change if that
# parameter grew a little. So we take a small step the other way:
#
# $$
# \theta \leftarrow \theta - \eta \, \nabla_\theta L(\theta)
# $$
#
# One such step is an **update**, and its size $\eta$ (`lr`) is the **learning rate**, another
# hyperparameter. The gradient over the whole corpus would be slow to compute, so each update
# estimates it on one random batch. That is **stochastic gradient descent** (SGD). In PyTorch, an
# **optimizer** holds the parameters and applies the rule, and an update takes four lines:


# %%
def update_parameters(model, optimizer, pairs):
    """Make one update on the batch `pairs`, and return its loss before the update."""
    optimizer.zero_grad()  # clear the gradients of the previous update
    loss = compute_loss(model, pairs)  # forward pass
    loss.backward()  # backward pass: add dL/dθ to each parameter's .grad
    optimizer.step()  # θ ← θ - lr * θ.grad
    return loss.item()


# %% [markdown]
# `backward` runs **backpropagation**: it applies the chain rule of calculus from the loss down to
# every embedding. It changes no parameter, and it *adds* to the gradients already stored. Without
# `zero_grad`, each update would use the sum of all gradients so far.
#
# The library's `Trainer`, which trains the translation models of every later chapter, does the
# same. With its extras turned off, three of its updates must leave every parameter where three of
# ours do.


# %%
def check_updates_match_trainer(initial_model, pairs, steps=3, lr=0.1):
    loop_model, library_model = copy.deepcopy(initial_model), copy.deepcopy(initial_model)
    optimizer = torch.optim.SGD(loop_model.parameters(), lr=lr)
    for _ in range(steps):
        update_parameters(loop_model, optimizer, pairs)

    sides = [IndexedDataset.from_lists(encode_lines(side)) for side in zip(*pairs, strict=True)]
    # 4,096 tokens hold all of `pairs`, so each update uses the same batch.
    batches = TranslationBatchIterator(*sides, batch_tokens=4096, device_tokens=4096, seed=0)
    no_extras = {"schedule": "constant", "warmup": 0, "weight_decay": 0.0, "clip": 0.0}
    sgd_settings = TrainingSettings(steps=steps, optimiser="sgd", learning_rate=lr, **no_extras)
    Trainer(library_model, CrossEntropy(), batches, sgd_settings).train()

    torch.testing.assert_close(loop_model.state_dict(), library_model.state_dict())
    print(f"After {steps} updates, all parameters equal the Trainer's.")


if chapter.scale != "full":  # under torchrun, a Trainer expects its model on a GPU
    check_updates_match_trainer(model, sample_pairs)

# %% [markdown]
# ### The loop
#
# Training is that update, repeated. One pass over the training set is an **epoch**, and we shuffle
# the pairs before each. We also exchange SGD for Adam, an optimizer that adapts the step size of
# each parameter and trains Transformers much faster; [chapter 7](07_optimisation.py) builds it.
# After each epoch we measure the loss on validation pairs, with no update.

# %%
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
valid_pairs = toy.pairs(100, "valid")
shuffler = random.Random(chapter.seed)

for epoch in range(1, 4):
    model.train()
    shuffler.shuffle(toy_pairs)
    losses = []
    for pairs in batched(toy_pairs, 32):
        losses.append(update_parameters(model, optimizer, pairs))

    model.eval()
    with torch.no_grad():
        valid_loss = compute_loss(model, valid_pairs).item()
    print(
        f"epoch {epoch}: mean training loss {sum(losses) / len(losses):.2f}, "
        f"validation loss {valid_loss:.2f}, perplexity {math.exp(valid_loss):.1f}"
    )

assert valid_loss < initial_loss / 3

# %% [markdown]
# In a few seconds the effective number of choices has fallen from about V to just a few, on
# sentences that the model was never trained on. The training figure is the higher one only because
# it averages over the epoch, during which the model was improving. `model.eval()` turns off the
# random noise that some layers add in training, and `no_grad` saves the memory that a backward pass
# would need.
#
# ### Greedy search
#
# To translate we have no target to shift. So we start from BOS, take the most probable token,
# append it to the decoder's input, and repeat until EOS. This is **greedy search**:
#
# $$
# \hat{y}_t = \operatorname*{argmax}_v \; p_\theta(v \mid \hat{y}_{<t}, x)
# $$


# %%
@torch.no_grad()
def search_greedily(model, tokenizer, sentence, max_length=60):
    """Return the translation of `sentence`, and the probabilities [T, V] of its T steps."""
    source = torch.tensor([[*tokenizer.encode([sentence])[0], EOS]])  # [1, S]
    output_ids, step_probs = [BOS], []
    while output_ids[-1] != EOS and len(output_ids) < max_length:
        logits = compute_logits(model, source, torch.tensor([output_ids]))[0, -1]  # [V]
        step_probs.append(logits.softmax(dim=-1))
        output_ids.append(int(logits.argmax()))
    return tokenizer.decode(output_ids), torch.stack(step_probs)


for sentence in ("The man buys a car.", SENTENCE):
    print(sentence, "→", search_greedily(model, tokenizer, sentence)[0])

# %% [markdown]
# That is a complete neural translator. After so little training it manages the short sentence, and
# in the long one may get an ending wrong or repeat itself. Note what changed between the two loops:
# in training the prefix was always correct, but here the decoder continues from its own output,
# mistakes included.
#
# ### What the library adds
#
# From here on we call `chapter.train`, which runs the `Trainer` and caches the result. It adds
# batches of similar length ([chapter 2](02_text_to_tokens.py)); a faster optimizer, a learning rate
# that changes over time and a limit on the gradient's size ([chapter 7](07_optimisation.py)); and
# checkpoints from which a run resumes. Its search, beam search, follows five candidates at once
# ([chapter 6](06_search.py)).
#
# Two additions change the loss that you will see. Label smoothing
# ([chapter 8](08_regularisation.py)) gives a tenth of $q$ to the whole vocabulary, so that the
# training loss can never reach 0. And on a CPU, each training batch computes the softmax over only
# a sample of the rare tokens, which is the sampled softmax of [chapter 7](07_optimisation.py).
# Other toolkits have the same parts under these names:
#
# | Here | transformers | fairseq |
# |---|---|---|
# | `source` | `input_ids` | `src_tokens` |
# | `decoder_input_ids` | the same, made by `shift_tokens_right` | `prev_output_tokens` |
# | `labels` | `labels` | `target` |
# | `CrossEntropy` | PyTorch's `CrossEntropyLoss` | `LabelSmoothedCrossEntropyCriterion` |
#
# ## Experiment: overfitting
#
# How much do examples matter? We train two models with the same hyperparameters. The first gets the
# whole training set. The second gets the same number of updates on a fiftieth of it, and so about
# fifty times as many epochs. Each learns its vocabulary from its own pairs.
#
# **Predict before you read on.** Which will reach the lower training loss? Which will translate new
# sentences better? Will either beat the dictionary?

# %%
small_corpus = replace(corpus, train=corpus.train[::50])
run = chapter.train(corpus, **settings)
small_run = chapter.train(small_corpus, **run.record["settings"])  # the same hyperparameters
runs = {"all pairs": run, "a fiftieth": small_run}

# %% tags=["hide-input"]
chapter.show(
    plots.plot_learning_curves({label: trained.log() for label, trained in runs.items()}),
    "learning",
    "With few pairs the training loss falls sooner, yet unseen sentences are translated far worse.",
    alt="Two plots against updates. Training loss falls for both models. Validation BLEU rises "
    "steeply with all pairs, and stays low with a fiftieth.",
)

# %% [markdown]
# The right-hand panel measures BLEU, which [chapter 3](03_measuring_translation.py) builds. It
# counts the words of a translation, and its runs of two to four words, that also occur in a
# reference translation, on a scale from 0 to 100. The second model's training loss shows no trouble
# at all, but its validation BLEU does. To see why, let both models translate pairs that they were
# trained on, and then pairs that they were not.

# %% tags=["hide-input"]
rows = []
for label, trained in runs.items():
    row = {"model": label}
    for split, pairs in [("training", small_corpus.train[:50]), ("validation", corpus.valid[:50])]:
        english, german = zip(*pairs, strict=True)
        hypotheses = trained.translator().translate(english, beam=1)
        row[f"BLEU on {split} pairs"] = f"{score(hypotheses, german, 'de').bleu:.0f}"
    rows.append(row)
table(rows, f"Computed here on 50 pairs of each split of the {corpus_name} corpus.")

# %% [markdown]
# The second model has learnt its pairs by heart, which is quicker than learning German. Doing well
# on the training set by means that do not carry over to new data is **overfitting**; doing well on
# new data is **generalization**. The loss rewards both alike. With enough pairs, the rules of the
# language become the easiest way to lower it. Only held-out sentences can tell which has happened,
# and that is why we keep them.
#
# Now we open the test set, once. The table also gives chrF, which counts runs of characters, and so
# gives partial credit for the right word with the wrong ending.

# %%
translator = run.translator()
sources, references = zip(*corpus.test, strict=True)
systems = {
    "Dictionary": [translate_word_by_word(sentence) for sentence in sources],
    "Transformer, a fiftieth of the pairs": small_run.translator().translate(sources),
    "Transformer": translator.translate(sources),
}
scores = dict(zip(systems, compare(systems.values(), references, "de"), strict=True))
assert scores["Transformer"].bleu_gap.interval[0] > 0, "expected a gain over the dictionary"

# %% tags=["hide-input"]
chapter.show_scores(
    {system: chapter.record(system, corpus, "test", result) for system, result in scores.items()}
)

# %% [markdown]
# The brackets are 95% confidence intervals: they show how far a score might move with another
# sample of test sentences. The string after the table says exactly how BLEU was computed. The model
# that had all the pairs is ahead by far more than the intervals. The other two are both poor, in
# different ways. chrF clearly prefers the dictionary, which has the right words with the wrong
# endings and in the wrong order; BLEU gives such words little credit.
#
# Why not 100? Our grammar, like a real translator, has choices: a car is *Auto* or *Wagen*, and an
# adverb may open the sentence. A perfect model cannot know which the reference took. Exercise 2
# measures that ceiling.
#
# ## Look inside: next-token probabilities and attention
#
# Our greedy search works on the library's model too, and must agree with the library's search when
# that is limited to one candidate.

# %%
cpu_translator = run.translator("cpu")
translation, _ = search_greedily(cpu_translator.model, cpu_translator.tokenizer, SENTENCE)
assert translation == cpu_translator(SENTENCE, beam=1)
print(translation)

# %% [markdown]
# Both articles are right now, and the verb has gone to the end. We never mentioned gender or word
# order; the model needed them to lower its loss. Since the search returns the probabilities, we can
# also see where the model hesitates. Here is a sentence that has more than one right translation.

# %% tags=["hide-input"]
AMBIGUOUS_SENTENCE = "The man buys a car today."
_, step_probs = search_greedily(cpu_translator.model, cpu_translator.tokenizer, AMBIGUOUS_SENTENCE)
top_probs, top_ids = step_probs.topk(2)  # each [T, 2]
best_tokens, second_tokens = map(translator.tokenizer.convert_ids_to_tokens, top_ids.T.tolist())
best_probs, second_probs = top_probs.T.tolist()

figure, axes = plots.create_figure(height=3.0)
steps = range(len(best_tokens))
axes.bar(steps, best_probs, label="generated token")
bars = axes.bar(steps, second_probs, bottom=best_probs, label="runner-up")
bar_labels = [second_tokens[step] if second_probs[step] > 0.1 else "" for step in steps]
axes.bar_label(bars, bar_labels, label_type="center", fontsize=9)
axes.set_xticks(steps, best_tokens)
axes.set(xlabel="generated token", ylabel="probability", ylim=(0, 1))
axes.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
chapter.show(
    figure,
    "probabilities",
    f"Translating '{AMBIGUOUS_SENTENCE}', the model is uncertain at only a few steps.",
    alt="A stacked bar for each step gives the probabilities of the two most probable tokens.",
)

# %% [markdown]
# The model is torn where German offers a choice: whether to open with *Heute*, and which word to
# use for the car. That second choice is made at the article, *ein* or *einen*. Once the article is
# generated the noun is nearly certain, because the model conditions on its own past. (No bar quite
# reaches 1: that is label smoothing.)
#
# To find the source word that it needs, the decoder uses attention, the subject of
# [chapter 4](04_attention.py): at each step it takes a weighted mean of the encoder's hidden
# states. We can draw the weights.

# %% tags=["hide-input"]
attention = translator.attention(SENTENCE)
chapter.show(
    plots.plot_attention(attention.source, attention.target, attention.weights.mean(axis=(0, 1))),
    "attention",
    "Attention, averaged over layers and heads. For the verb, the model attends to 'bought'.",
    alt="A heat map with a row for each German token and a column for each English one. "
    "The weights lie near the diagonal, except at the verb.",
)

# %% [markdown]
# Compare this with the lines that we drew at the start. Nobody told the model which words
# correspond, yet it has found many of the same links. Treat such pictures as hints: each encoder
# state already mixes in its neighbours, so a weight is not an explanation.
#
# ## Scale up: Multi30k
#
# At `laptop` scale this same file runs on Multi30k, a corpus of image captions translated by people
# (Elliott et al. 2016), and records what it finds. We load that record here.

# %% tags=["hide-input"]
SAMPLE_SENTENCES = [
    "A little girl in a red coat is feeding the ducks.",
    "Two old men are playing chess in the park.",
    SENTENCE,
    "Parliament postponed the vote on the budget.",
]
for label, trained in runs.items():
    chapter.record_curve(label, trained)
chapter.record_samples([{"English": line, "German": translator(line)} for line in SAMPLE_SENTENCES])

record = chapter.recorded()
chapter.show_recorded_scores()
chapter.show(
    plots.plot_learning_curves(record["curves"]),
    "recorded",
    "Recorded on Multi30k: on real text too, the lower training loss belongs to the worse model.",
    alt="Training loss and validation BLEU against updates. The model with a fiftieth of the "
    "pairs has about half the training loss and a quarter of the BLEU.",
)
table(record["samples"], "The recorded model's translations of sentences that we wrote.")

# %% [markdown]
# Real text gives lower scores, since people word things in many more ways than our grammar does.
# With only a few hundred pairs the network loses to the dictionary on both measures. With all of
# them it gets both of our captions right. To repeat the run, or to make a larger one on a GPU:
#
# ```bash
# python chapters/01_first_translator.py --scale laptop
# python chapters/01_first_translator.py --scale full
# ```
#
# The second trains on IWSLT14, a [larger corpus](../docs/large-corpora.md) of talks, and first
# prints what that will cost. We have not run it. For text of your own you need no chapter:
#
# ```bash
# nmt train --train my.en my.de --out my-model --minutes 5
# nmt translate my-model < test.en > output.de
# nmt score output.de --ref test.de
# ```
#
# ## Limits: domain shift and hallucination
#
# Look again at the last two samples. The model was trained only on captions, which seldom say what
# somebody knows and never discuss a budget. A kind of text, with its own words and style, is a
# **domain**. We can provoke the same failure in the toy world, whose grammar has a second domain:
# office work, with the same syntax and other words.

# %% tags=["hide-input"]
office_sources, office_references = zip(*toy.pairs(50, "test", domain="office"), strict=True)
hypotheses = translator.translate(office_sources)
rows = [
    {"English": english, "model": hypothesis, "correct": german}
    for english, hypothesis, german in zip(
        office_sources, hypotheses, office_references, strict=True
    )
]
table(sorted(rows, key=lambda row: len(row["English"]))[:3])
note(f"Computed here on synthetic office sentences: {score(hypotheses, office_references, 'de')}.")

# %% [markdown]
# The model does not say "I do not know this word". The softmax must give its probability to
# something, so the model generates words that it does know, and they are wrong. Output that the
# source does not support is a **hallucination**. The better a model gets, the more fluent such
# errors become, which is the reason to read translations beside their sources, as well as scores.
#
# Remember too what this chapter cannot show. The toy grammar has a few hundred words and no
# exceptions. The two models have different vocabularies, so their losses per token are only roughly
# comparable. We trained each once, and the intervals cover the choice of test sentences, not the
# random seed. And BLEU measures likeness to one reference, which is not the same as being right.
#
# ## Summary
#
# - An autoregressive encoder-decoder predicts the next token from the source and the target so far.
#   A softmax turns its logits into probabilities.
# - Training minimises the cross-entropy, or negative log-likelihood, under teacher forcing.
#   Perplexity is its exponential.
# - An update is `zero_grad`, a forward pass, `backward` and `step`. Translation is a search.
# - Agreement and word order are learnt without being taught, if there are enough examples.
# - The training loss cannot tell generalization from overfitting. A validation set can.
# - Outside its domain, a model is wrong without warning.
#
# ## Exercises
#
# 1. **Pencil.** A model gives the four tokens of a translation the probabilities 0.5, 0.5, 0.25
#    and 1. What are the sentence's probability, the loss and the perplexity? Why does ranking by
#    probability favour short translations?
# 2. **The ceiling.** `toy.pairs(200, "test", wording=1)` gives the test sentences with other,
#    equally correct German. What BLEU does this perfect translator get? Score the model against
#    five such references at once.
# 3. **Misaligned pairs.** Pair each training source with the *next* pair's target, and train.
#    Predict the BLEU, and what the output will look like.
# 4. **Length generalization.** Train only on sentences of at most eight words, and compare BLEU on
#    short and long test sentences.
# 5. **Forget the shift.** Give the decoder `labels` as its input, in place of `decoder_input_ids`.
#    Predict the training loss, the validation loss and the output of greedy search.
# 6. **Open.** Could the model's own probabilities warn us of a sentence from another domain? Try
#    the scores from `translator.nbest`, and look for cases that fool your detector.
#
# Worked answers are in the [solutions](solutions/01_first_translator.py).
#
# ## Reading
#
# - Sutskever, Vinyals and Le (2014), [*Sequence to Sequence Learning with Neural
#   Networks*](https://arxiv.org/abs/1409.3215). Translation as next-token prediction.
# - Bahdanau, Cho and Bengio (2015), [*Neural Machine Translation by Jointly Learning to Align and
#   Translate*](https://arxiv.org/abs/1409.0473). Attention.
# - Vaswani et al. (2017), [*Attention Is All You Need*](https://arxiv.org/abs/1706.03762). The
#   network that we left closed.
# - Koehn and Knowles (2017), [*Six Challenges for Neural Machine
#   Translation*](https://arxiv.org/abs/1706.03872). What goes wrong, starting with domains and
#   small data.
# - Elliott, Frank, Sima'an and Specia (2016), [*Multi30K: Multilingual English-German Image
#   Descriptions*](https://arxiv.org/abs/1605.00459). The real corpus.
