# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # RecoverSAT
#
# **If parallel decoding must make errors, can a model learn to notice them and recover?**
#
# The models of chapter 19 try to avoid mixing two translations. RecoverSAT (Ran et al. 2020) lets
# it happen, and recovers. It generates several segments of a sentence side by side, and each can
# stop early, continue for longer or delete itself when it sees how its neighbours have begun. By
# the end you will be able to:
#
# - write down the factorization, and say which tokens it treats as independent;
# - implement the training targets, the attention mask and the decoding loop;
# - show that each kind of recovery is learnt from one kind of corrupted training example;
# - read an ablation study, and separate what it shows from what it does not.
#
# You need chapter 19. The toy run takes under a minute, and the `laptop` run about 80 minutes.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale
BENCHMARK = "iwslt16-en-de"  # at full scale; or "wmt14-en-de" or "wmt16-en-ro"

from dataclasses import replace
from itertools import pairwise
from random import Random

import numpy as np
import torch

from nmt_core import Translator, by_length
from nmt_core.course import Chapter, diagrams, plots, steppers, table
from nmt_core.course.inference_benchmark import benchmark_decoding, measure_latencies
from nmt_core.data.corpora import Corpus
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.segments import build_inputs_and_labels, build_segments
from nmt_core.data.tokenizer import BOS, DEL, EOS, PAD
from nmt_core.layers.positions import get_sinusoid_table
from nmt_core.models.semi_autoregressive import RecoverSAT, build_step_mask
from nmt_core.settings.models import RecoverSATSettings
from nmt_core.settings.paper_presets import RECOVERSAT_PAPER_SETTINGS

chapter = Chapter("20_recoversat", SCALE)
torch.manual_seed(chapter.seed)
TINY = {"width": 32, "encoder_layers": 1, "decoder_layers": 2, "steps": 300, "valid_every": 300}
LAPTOP = {"width": 96, "encoder_layers": 3, "decoder_layers": 2}
corpus_name, teacher_settings = chapter.plan(
    toy=("toy", TINY),
    laptop=("multi30k", LAPTOP | {"steps": 2000, "batch_tokens": 1536, "valid_every": 2000}),
    full=(BENCHMARK, RECOVERSAT_PAPER_SETTINGS[BENCHMARK] | {"subword_type": "bpe"}),
    runs=12,
)

# %% [markdown]
# ## Segments in place of adjacent groups
#
# Chapter 19's semi-autoregressive Transformer, SAT, predicts $K$ *adjacent* tokens in one step. But
# adjacent tokens are just the ones that depend on each other most. Give it the choice between *Das
# Kind liest heute* and *Heute liest das Kind*, with $K=2$. Its first step chooses between *Das* and
# *Heute*, and independently between *Kind* and *liest*, so half of its probability goes to *Das
# liest* and *Heute Kind*. Later steps can see such an error, but can do nothing about it: a token
# that has been generated stays. In chapter 19's recorded run, even $K=2$ lost two BLEU and repeated
# a quarter more tokens than the teacher.
#
# RecoverSAT divides the work the other way. It cuts the translation into $K$ contiguous spans,
# called **segments**, and generates them at the same time, each from left to right. For a target of
# nine tokens and $K=3$, these are the tokens that each step generates:
#
# | Step | SAT | RecoverSAT |
# |---|---|---|
# | 1 | 1, 2, 3 | 1, 4, 7 |
# | 2 | 4, 5, 6 | 2, 5, 8 |
# | 3 | 7, 8, 9 | 3, 6, 9 |
#
# Both generate three tokens per step. But RecoverSAT's three are far apart, and from the second
# step on, each is conditioned on its left neighbour. Note that $K$ now counts segments, where in
# SAT it was the size of a group.
#
# Write $y^i_t$ for token $t$ of segment $i$, and $y^i_{<t}$ for the tokens before it in that
# segment. With $x$ the source and $L$ the length of the longest segment, the model is
#
# $$
# p(y^1, \dots, y^K \mid x)
# = \prod_{t=1}^{L} \prod_{i=1}^{K} p(y^i_t \mid y^1_{<t}, \dots, y^K_{<t}, x) .
# $$
#
# A segment that has ended contributes no more factors. Every token is conditioned on the earlier
# steps of *all* segments, including those to its right. Only the tokens of the same step are
# conditionally independent. Decoding takes $L$ passes, which is about $T/K$ for a target of $T$
# tokens if the segments are equally long.
#
# ## Dynamic termination and segment deletion
#
# The first step is still a non-autoregressive prediction: $K$ segments choose their first tokens
# without seeing one another. So the multi-modality problem has not gone away. A segment may start
# later in the sentence than its left neighbour expected, which would leave tokens missing. Or two
# segments may start at the same point, which would repeat tokens. From the second step on, the
# segments can see what has happened, and there is one mechanism for each error.
#
# - **Dynamic termination** prevents missing tokens. No length is predicted. A segment continues
#   until it reaches the point at which the next one began, and then generates EOS. If its neighbour
#   started late, it simply runs for longer.
# - **Segment deletion** removes repeated tokens. The vocabulary has one more special token, DEL. A
#   segment that finds that it duplicates its neighbour generates DEL in place of EOS, and is
#   dropped from the output.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_recoversat(),
    "recoversat",
    "Three segments grow in parallel. The second duplicates the first, and deletes itself.",
    alt="Three columns of tokens over four steps: 'a small dog', 'a small' followed by the delete "
    "token, and 'is running home'. The first and third are joined into the translation.",
)

# %% [markdown]
# Read the diagram row by row. In step 1, segments 1 and 2 both generate *a*. That is not yet
# evidence of an error, since a sentence may contain *a* twice. After step 2 both have *a small*,
# and in step 3 the second gives up. Segment 1 continues up to *is*, where segment 3 began. Six
# tokens have taken four passes, where an autoregressive decoder takes seven.
#
# Neither mechanism is a rule in the search. EOS and DEL are ordinary outputs of the softmax, and
# the model has to learn when to predict them. So most of the method lies in its training data.
#
# ## Building the training targets
#
# A parallel corpus has no segments, so we have to make them. The obvious way is to divide each
# target into $K$ equal parts. But a model trained only on those can end each segment by counting,
# without ever attending to its neighbour, and it never sees a DEL. At inference, after its first
# bad start, it would be in a state unlike any in its training data. This mismatch between correct
# training prefixes and the model's own is **exposure bias**. The remedy here is to put the errors
# into the training data, together with the correct response to them.
#
# ### Random and equal splits
#
# With probability $p$ we split the target at $K-1$ random positions, and otherwise equally. After a
# random split, the only way for a segment to know where to stop is to look at the first tokens of
# the next one. That teaches dynamic termination.


# %%
def split_tokens(target, segment_count, at_random, generator):
    """Split the list `target` into `segment_count` contiguous spans."""
    if at_random and len(target) >= segment_count:
        ends = sorted(generator.sample(range(1, len(target) + 1), segment_count - 1))
    else:
        size, remainder = divmod(len(target), segment_count)  # the first spans get the remainder
        ends = [i * size + min(i, remainder) for i in range(1, segment_count)]
    return [target[start:end] for start, end in pairwise([0, *ends, len(target)])]


assert split_tokens(list("abcdefg"), 3, False, Random(0)) == [list("abc"), list("de"), list("fg")]

# %% [markdown]
# Random splits have a cost. The number of passes is the length of the *longest* segment, and a
# model that imitates random splits generates unbalanced ones. Twenty tokens in five equal segments
# have four tokens each, but the longest of five random ones has more than eight on average
# (exercise 2). We need random splits for quality and equal ones for speed.
#
# The solution is **annealing**: changing a hyperparameter gradually during training. After $n$ of
# $N$ updates,
#
# $$
# p = 1 - \frac{n}{N} .
# $$
#
# Early training teaches the model to complete any split. Late training teaches it to *start* its
# segments at equal intervals. The hope is that it keeps the first skill while learning the second.
#
# ### Injecting repeated segments
#
# With probability $q$, we split the target into only $K-1$ segments. Then we choose one of them,
# copy a prefix of it of random length, end the copy with DEL, and insert it directly to the right
# of the original. We call this a **pseudo-repetition**. It teaches deletion.
#
# The value of $q$ is a compromise. At 0 the model never sees DEL. At 1 every example has a deleted
# segment, so the model learns to waste one of its $K$. We use 0.5, as the authors' code does. In
# this chapter $p$ and $q$ are these two probabilities, as in the paper; the library's settings are
# `random_cuts` and `repeat_rate`.


# %%
def sample_segments(target, segment_count, p, q, generator):
    """Return `segment_count` segments for the ids `target`, each ending in EOS or DEL."""
    has_repetition = generator.random() < q
    at_random = generator.random() < p
    span_count = segment_count - 1 if has_repetition else segment_count
    spans = split_tokens(target, span_count, at_random, generator)
    segments = [[*span, EOS] for span in spans]
    if has_repetition:
        index = generator.choice([i for i, span in enumerate(spans) if span])
        prefix = spans[index][: generator.randint(1, len(spans[index]))]
        segments.insert(index + 1, [*prefix, DEL])
    return segments


a, b, c, d, e = range(10, 15)
NAMES = {a: "a", b: "b", c: "c", d: "d", e: "e", BOS: "BOS", EOS: "EOS", DEL: "DEL", PAD: "-"}
for seed in range(200):
    segments = sample_segments([a, b, c, d, e], 3, 0.5, 0.5, Random(seed))
    assert segments == build_segments([a, b, c, d, e], 3, 0.5, 0.5, Random(seed))
    kept_tokens = [token for segment in segments if segment[-1] == EOS for token in segment[:-1]]
    assert kept_tokens == [a, b, c, d, e]
    if seed < 5:
        print(" | ".join(" ".join(NAMES[token] for token in segment) for segment in segments))

# %% [markdown]
# The printed lines are five training targets for the same sentence, *a b c d e*. In every one, the
# segments that end in EOS concatenate to the sentence. A segment may be empty, and then consists of
# EOS alone. The library samples a new split each time that it puts a sentence into a batch, so this
# is also a form of data augmentation.
#
# ### Decoder inputs, labels and the loss
#
# For teacher forcing, we concatenate the segments into one sequence. Each is shifted right behind a
# BOS of its own, and its positions are counted from 0. So an input's position is also the decoding
# step at which the decoder would receive it.
#
# One detail matters. The copied tokens of a pseudo-repetition are *inputs*, but they must not be
# *labels*. We are teaching the model to delete a repetition, and not to generate one. With $R$ the
# set of copied tokens, the loss is the cross-entropy of all the others, including every EOS and
# DEL:
#
# $$
# \mathcal{L} = -\sum_{(i, t) \notin R} \log p(y^i_t \mid y^1_{<t}, \dots, y^K_{<t}, x)
# $$
#
# The loss already ignores padding, so we give the copied tokens the label PAD, shown as "-".


# %%
def concatenate_segments(prefixes):
    """Return the input ids, positions and segment ids, each [T], for K lists of tokens."""
    input_ids, positions, segment_ids = [], [], []
    for index, prefix in enumerate(prefixes):
        input_ids += [BOS, *prefix]
        positions += range(len(prefix) + 1)
        segment_ids += [index] * (len(prefix) + 1)
    return torch.tensor(input_ids), torch.tensor(positions), torch.tensor(segment_ids)


def build_labels(segments):
    """Return the labels of `segments`, with PAD for the copied tokens of a repetition."""
    labels = []
    for *tokens, end_token in segments:
        labels += [PAD] * len(tokens) if end_token == DEL else tokens
        labels.append(end_token)
    return labels


segments = [[a, b, c, EOS], [a, b, DEL], [d, e, EOS]]
prefixes = [segment[:-1] for segment in segments]
input_ids, positions, segment_ids = concatenate_segments(prefixes)
labels = build_labels(segments)
assert (input_ids.tolist(), labels) == build_inputs_and_labels(segments)

# %% tags=["hide-input"]
input_names = [NAMES[token] for token in input_ids.tolist()]
for heading, values in {
    "input": input_names,
    "label": [NAMES[token] for token in labels],
    "position": positions.tolist(),
    "segment": segment_ids.tolist(),
}.items():
    print(f"{heading:<9}" + "".join(f"{value:>5}" for value in values))

# %% [markdown]
# ## The attention mask and segment embeddings
#
# Training must show each position exactly what it will see at inference: the inputs of the same or
# an earlier step, in whichever segment. If $\pi(u)$ is the position of input $u$ within its
# segment, `positions` in the code, then query $u$ may attend to key $v$ if
#
# $$
# \pi(v) \le \pi(u) .
# $$
#
# It is the causal mask's inequality, applied to decoding steps in place of indices in the sequence.

# %%
mask = positions[None, :] <= positions[:, None]  # [T queries, T keys], True where allowed
torch.testing.assert_close(mask, build_step_mask(positions))

# %% tags=["hide-input"]
figure, axes = plots.create_figure(height=3.8, width=5)
row_names = [f"{name} → {NAMES[label]}" for name, label in zip(input_names, labels, strict=True)]
plots.plot_heatmap(axes, input_names, row_names, mask).set_clim(0, 1.5)
for boundary in segment_ids.diff().nonzero().flatten() + 0.5:
    axes.axhline(boundary, color="black")
    axes.axvline(boundary, color="black")
axes.set(xlabel="key", ylabel="query: input → label")
chapter.show(
    figure,
    "mask",
    "Every block is a causal mask: each segment attends to the earlier steps of all segments.",
    alt="A ten by ten attention mask, divided into three by three blocks, one for each pair of "
    "segments. The lower triangle of every block is filled.",
)

# %% [markdown]
# Look at the row `c → EOS`. To decide that the first segment ends here, the model must know that
# the next surviving segment begins with *d*, and the mask lets it attend to that *d*, far to its
# right. The row `b → DEL` can attend to *a b* in both of the first two segments, which is the
# evidence for deleting.
#
# An ordinary causal mask over the concatenation would be wrong in both directions. It would hide
# *d* from the first segment. It would also show the last segment all of the first, including tokens
# that do not exist yet at inference. Such a model reaches a low training loss, and decodes badly.
#
# One problem remains. All $K$ inputs of the first step are BOS at position 0, and they attend to
# the same keys. They would have identical hidden states, and all predict the same token. A learnt
# **segment embedding** tells them apart. The decoder's input vector for token $w$ at position $\pi$
# of segment $i$ is
#
# $$
# \sqrt{D} \, E_w + \alpha \, \mathrm{PE}(\pi) + G_i ,
# $$
#
# where $E$ is the token embedding matrix of width $D$, PE is chapter 5's sinusoidal positional
# encoding with scale $\alpha$ (`position_scale`), and $G$ holds the $K$ segment embeddings. These
# $K \times D$ numbers are the only parameters that RecoverSAT adds to a Transformer. The decoder
# layers are unchanged, so we borrow them from the library.


# %%
def run_decoder(model, source, prefixes):
    """Return the hidden states [T, D] for `source` [S] and the K concatenated `prefixes`."""
    input_ids, positions, segment_ids = concatenate_segments(prefixes)
    embedding = model.target_embedding
    x = embedding.embed_scaled(input_ids)  # [T, D]
    x = x + model.settings.position_scale * get_sinusoid_table(len(x), x)[positions]
    x = (x + embedding.segments(segment_ids))[None]  # [1, T, D]

    mask = positions[None, :] <= positions[:, None]
    state = model.start(source[None])  # runs the encoder
    for layer, encoder_kv in zip(model.decoder, state.encoder_kv, strict=True):
        x, _ = layer(x, mask, None, encoder_kv, state.src_mask)
    return model.decoder_norm(x)[0]


untrained = RecoverSAT(RecoverSATSettings(width=32, segments=3), vocab_size=50).eval()
source = torch.randint(10, 50, [6])
hidden = run_decoder(untrained, source, prefixes)
torch.testing.assert_close(hidden, untrained(source[None], input_ids[None])[0])

# Changing e, an input at position 2, affects no earlier step of any segment.
changed = run_decoder(untrained, source, [[a, b, c], [a, b], [d, a]])
torch.testing.assert_close(changed[positions < 2], hidden[positions < 2])
assert not changed[2].allclose(hidden[2])  # but it does affect position 2 of the first segment

# %% [markdown]
# ## The decoding loop
#
# Decoding is greedy. We start with $K$ empty segments. In each step, one decoder pass gives a
# distribution at the last input of each unfinished segment, and that segment appends its most
# probable token:
#
# $$
# y^i_t = \arg\max_w \; p(w \mid y^1_{<t}, \dots, y^K_{<t}, x)
# $$
#
# When all have ended, we drop those that end in DEL and concatenate the rest. The tokens of a
# finished segment stay visible to the others, but its EOS or DEL never becomes an input, just as in
# training. The first segment may neither be empty nor delete itself, so there is always an output.
#
# We add one feature for experiments. In **forced decoding** we dictate some output tokens, and let
# the model continue from them. With it we can cause an error on purpose.


# %%
@torch.no_grad()
def decode_segments(translator, text, forced, max_steps=20):
    """Return the ids of K segments for `text`. Segment i starts with the token id `forced[i]`."""
    model, tokenizer = translator.model, translator.tokenizer
    source = torch.tensor([*tokenizer.encode([text])[0], EOS])
    never_generated = [token for token in tokenizer.suppressed_token_ids if token != DEL]
    prefixes = [[] for _ in range(model.settings.segments)]
    end_tokens = {}  # EOS or DEL, by the index of each finished segment
    for step in range(max_steps):
        hidden = run_decoder(model, source, prefixes)  # [T, D]
        last_indices = torch.tensor([len(prefix) + 1 for prefix in prefixes]).cumsum(0) - 1
        log_probs = model.head(hidden[last_indices])  # [K, V]
        log_probs[:, never_generated] = -torch.inf
        log_probs[0, [DEL, EOS] if step == 0 else [DEL]] = -torch.inf

        for index, token in enumerate(log_probs.argmax(dim=1).tolist()):
            if index in end_tokens:
                continue
            if step == 0 and index in forced:
                prefixes[index].append(forced[index])
            elif token in (EOS, DEL):
                end_tokens[index] = token
            else:
                prefixes[index].append(token)
        if len(end_tokens) == len(prefixes):
            break
    return [[*prefix, end_tokens.get(index, EOS)] for index, prefix in enumerate(prefixes)]


def join_segments(segments):
    """Return the ids of the translation: the concatenation of the segments that end in EOS."""
    return [token for segment in segments if segment[-1] == EOS for token in segment[:-1]]


# %% [markdown]
# To run it we need a trained model. Learning to translate *and* to recover takes thousands of
# updates, so the live run isolates the second skill. A tiny model with $K=3$ memorizes three
# sentence pairs. It cannot translate anything else, but any error that it makes on these three is
# an error of coordination between segments.

# %%
PAIRS = [
    ("The old woman gives a child the red book.", "Die alte Frau gibt einem Kind das rote Buch."),
    (
        "A small dog runs across our green meadow.",
        "Ein kleiner Hund rennt über unsere grüne Wiese.",
    ),
    (
        "Today my father reads a paper in the garden.",
        "Heute liest mein Vater im Garten eine Zeitung.",
    ),
]


def train_tiny_model(**overrides):
    """Return a RecoverSAT with three segments that has memorized PAIRS."""
    corpus = Corpus("en", "de", train=PAIRS * 8, valid=PAIRS, test=[])
    settings = TINY | {"subword_type": "bpe", "vocab_size": 600, "dropout": 0.0} | overrides
    run = chapter.train(corpus, preset="recoversat", segments=3, **settings)
    return Translator.load(run.directory, device="cpu")


tiny = train_tiny_model()
tokenizer = tiny.tokenizer
for english, german in PAIRS:
    (target,) = tokenizer.encode([german])
    for forced in ({}, {1: target[0]}, {2: target[-2]}):
        segments = decode_segments(tiny, english, forced)
        forced_text = {index: tokenizer.decode([token]) for index, token in forced.items()}
        expected = tiny.segments(english, forced_text)
        assert [tokenizer.convert_ids_to_tokens(segment) for segment in segments] == expected

# %% [markdown]
# Our loop generates the same segments as the library's, with and without forcing. The library's
# `decode_semi_autoregressive` also decodes a batch of sentences at once, and runs the encoder only
# once. It keeps a KV cache, which is valid because no hidden state depends on a later step, so each
# pass computes only $K$ new positions. The authors' implementation, `ranqiu92/RecoverSAT` on
# GitHub, is built on OpenNMT-py, and calls $K$ `--segment_num`.
#
# Now we cause an error. We force the second segment to start with the first word of the sentence,
# which the first segment is about to generate too. Step through the result.

# %%
english, german = PAIRS[0]
(target,) = tokenizer.encode([german])
segments = decode_segments(tiny, english, forced={1: target[0]})
assert segments[1][-1] == DEL and join_segments(segments) == target
chapter.show_stepper(
    steppers.build_recoversat_stepper([tokenizer.convert_ids_to_tokens(s) for s in segments]),
    "Computed here. Segment 2 deletes itself, and segment 1 generates the tokens in its place.",
)

# %% [markdown]
# One forced token caused two errors: the first word is there twice, and nothing has started on the
# middle of the sentence. Deletion repairs the first, and dynamic termination the second. Recovery
# is not free, because segment 1 now does the work of two and the sentence takes more passes. An
# error that would have cost a NAT quality costs RecoverSAT time.
#
# ## Experiment: what teaches the model to recover?
#
# We claimed that random splits teach termination, and pseudo-repetitions teach deletion. An
# **ablation study** tests such a claim by removing one component at a time. We train two more tiny
# models, one with $q=0$ and one with $p=0$, and give all three the same tests. In the *repetition*
# test, segment 2 is forced to start with the sentence's first token. In the *late start* test,
# segment 3 is forced to start with one of the last two tokens, so segment 2 has more to do than
# usual. A test is passed if the output is exactly the reference.
#
# **Predict before you read on.** Which model will fail which test? Will any of them make an error
# when nothing is forced?


# %%
def measure_recovery(translator):
    """Return the fraction of exactly correct translations of PAIRS, under each kind of forcing."""
    results = {"nothing forced": [], "repetition": [], "late start": []}
    for english, german in PAIRS:
        (target,) = translator.tokenizer.encode([german])
        for test, forced in [
            ("nothing forced", {}),
            ("repetition", {1: target[0]}),
            ("late start", {2: target[-2]}),
            ("late start", {2: target[-1]}),
        ]:
            segments = decode_segments(translator, english, forced)
            results[test].append(join_segments(segments) == target)
    return {test: np.mean(passed) for test, passed in results.items()}


complete = measure_recovery(tiny)
no_repetitions = measure_recovery(train_tiny_model(repeat_rate=0.0))
no_random_splits = measure_recovery(train_tiny_model(random_cuts=0.0))

# %% tags=["hide-input"]
table(
    [
        {"training": name} | {test: f"{fraction:.0%}" for test, fraction in fractions.items()}
        for name, fractions in {
            "complete": complete,
            "q = 0, no pseudo-repetitions": no_repetitions,
            "p = 0, no random splits": no_random_splits,
        }.items()
    ],
    "Computed here, on three memorized sentences: translations that are exactly correct.",
)

# %%
assert complete["repetition"] > 0.5 > no_repetitions["repetition"]
assert complete["late start"] > 0.5 > no_random_splits["late start"]

# %% [markdown]
# With nothing forced, the three models look alike. The differences appear only after an error. The
# model that never saw a pseudo-repetition cannot remove one. The model that saw only equal splits
# cannot adapt to a late start. It usually fails the repetition test too, because a deleted segment
# leaves a gap, and filling that gap takes dynamic termination. Each has the architecture that
# recovery needs, but a model recovers only from the kinds of error that it was trained on.
#
# This checks the mechanism. It does not tell us how often such errors arise in real translation, or
# what repairing them is worth. For that we turn to the recorded run.
#
# ## Recovery on real text
#
# The recorded run translates Multi30k from German into English, with chapter 19's teacher. As
# there, every student starts from the teacher's weights, and trains for 2,800 updates on the
# teacher's translations. The collapsed cells of this and the next sections hold the experiments,
# which run only at `laptop` or `full` scale. First we force the same repetition on a model with
# five segments, and a sentence of our own.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    student_settings, latency_sample_count = chapter.choose(
        toy=({}, 0),
        laptop=({"steps": 2800, "batch_tokens": 1280, "valid_every": 2800, "dropout": 0.0}, 150),
        full=(RECOVERSAT_PAPER_SETTINGS[BENCHMARK] | {"inherit": "encoder"}, 1000),
    )
    segment_counts, K = chapter.choose(
        toy=([], 0), laptop=([2, 3, 5, 10], 5), full=([2, 5, 10], 10)
    )
    languages = BENCHMARK.split("-")[1:] if chapter.scale == "full" else ["de", "en"]
    corpus = chapter.corpus(corpus_name, *languages)
    teacher = chapter.train(corpus, **teacher_settings)
    nat_run = chapter.train(corpus, preset="nat", teacher=teacher.directory, **student_settings)
    distilled_pairs = list(PreprocessedCorpus.load(nat_run.state_directory).iter_pairs())
    distilled = replace(corpus, train=distilled_pairs)

    def train_student(preset="recoversat", **overrides):
        """Train on the distilled corpus, starting from the teacher's weights."""
        options = {"teacher": teacher.directory, "distil": "off", "preset": preset}
        return chapter.train(distilled, **options | student_settings | overrides).translator()

    def force_repetition(translator, line):
        """Return the segments of `line`, unforced and with segment 2 starting like segment 1."""
        unforced = translator.segments(line)
        first_ids = translator.tokenizer.convert_tokens_to_ids(unforced[0][:1])
        return unforced, translator.segments(line, {1: translator.tokenizer.decode(first_ids)})

    students = {k: train_student(segments=k) for k in segment_counts}
    example = {
        "en": "The old woman gives the small child a red book today.",
        "de": "Ein alter Mann mit einem Hut liest vor einem Haus eine Zeitung.",
    }[corpus.src_lang]
    cases = dict(zip(("left alone", "forced"), force_repetition(students[K], example), strict=True))
    chapter.record("case", corpus, "valid", experiment="case", source=example, **cases)

case = chapter.recorded_rows("case")["case"]
END_NAMES = {"</s>": "EOS", "<delete>": "DEL"}
TITLES = {"left alone": "nothing forced", "forced": "segment 2 forced to start like segment 1"}
figure, panels = plots.create_figure(rows=2, height=1.8 + 0.5 * len(case["forced"]))
step_count = max(map(len, case["left alone"] + case["forced"]))
for axes, (key, title) in zip(panels, TITLES.items(), strict=True):
    rows = [[END_NAMES.get(token, token) for token in segment] for segment in case[key]]
    colors = [[plots.RED if "DEL" in row else plots.BLUE] * (len(row) - 1) for row in rows]
    plots.plot_token_grid(axes, rows, [[*row_colors, plots.GREY] for row_colors in colors])
    axes.set_xticks(range(step_count), range(1, step_count + 1))
    axes.set_xlim(-0.5, step_count - 0.5)
    axes.set(yticklabels=range(1, len(rows) + 1), xlabel="step", ylabel="segment", title=title)
figure.suptitle(case["source"], size="medium")
chapter.show(
    figure,
    "case",
    "Recorded. The forced segment, in red, is deleted, and the translation does not change.",
    alt="Two grids of five segments by decoding steps. In the lower one, segment 2 is 'An' and "
    "DEL, and segment 1 grows from 'An old man in' to 'An old man in a hat is'.",
)

# %% [markdown]
# Each column is one decoder pass, and the rows, read from the top, give the translation. Left to
# itself, the model starts its five segments at nearly equal intervals, as annealing intended.
#
# In the lower panel both mechanisms are at work. The forced segment sees its duplicate, and deletes
# itself at the first opportunity. That leaves a gap where *a hat is* should have been. The first
# segment had been going to stop after *in*, but now it continues until it meets *reading*. The
# translation is the same as before, and the error has cost three steps.
#
# ## Quality against latency
#
# The rules are those of chapter 19. `speedup` is at batch size 1, against the teacher's greedy
# search with its KV cache. Rep and Mis are the percentage increases in repeated and missing tokens
# over the teacher. CMLM has four iterations, and SAT generates two tokens per step.
#
# **Predict before you read on.** Ten segments could be ten times as fast. How fast will they be?

# %% tags=["hide-input"]
if chapter.scale != "toy":
    GREEDY = {"beam": 1}
    setups = {
        "Transformer greedy": (teacher.translator(), GREEDY),
        "NAT": (nat_run.translator(), GREEDY),
        "CMLM": (train_student("cmlm"), GREEDY),
        "SAT": (train_student("sat"), GREEDY),
        **{f"RecoverSAT K={k}": (student, GREEDY) for k, student in students.items()},
        "Transformer beam 5": (teacher.translator(), {"beam": 5}),
    }
    outputs, measures = benchmark_decoding(setups, corpus, "test", latency_sample_count)
    chapter.evaluate("race", outputs, corpus, **measures)

figure, axes = plots.create_figure(height=3.0)
plots.plot_speed_quality(axes, chapter.recorded_rows("race"))
chapter.show(
    figure,
    "frontier",
    "Recorded. RecoverSAT lies between the Transformer and NAT in both quality and latency.",
    alt="BLEU against speed-up. RecoverSAT with 2, 3 and 5 segments is within about three BLEU "
    "of the greedy Transformer at about twice its speed; with 10 it is five below at three times.",
)
chapter.show_recorded_scores("race", "steps", "speedup", "speedup_at_32", "Rep", "Mis")

# %% [markdown]
# Ten segments give three times the speed, not ten. A caption has only about 15 tokens, each segment
# needs a step for its EOS, and the encoder costs the same as ever.
#
# Five segments lose 1.4 BLEU against the teacher, with a confidence interval from 0.6 to 2.3, at
# 2.3 times its speed. That is six BLEU above NAT. It is also the best of our four values of $K$,
# but we compared them *only on the test set*. The best of four noisy scores is an optimistic
# estimate, and a proper choice of $K$ would use the validation set.
#
# Is RecoverSAT better than SAT? With five segments it is faster, 2.3 times against 1.7. Its BLEU is
# 0.6 higher, but we ran no paired test between the two, and different seeds of one model can differ
# by that much. This run does not establish a difference in quality.
#
# Nor should you take the order of 2, 3 and 5 segments for a law. Each is one seed, and chrF, unlike
# BLEU, falls steadily as $K$ grows. The two kinds of error pull in different directions: our models
# with few segments repeat tokens, and the one with ten omits them.
#
# ### Speed-up by sentence length
#
# The paper reports a speed-up of more than four, on a GPU and on corpora with longer sentences than
# our captions. Length should matter, since the encoder and the final EOS step cost the same however
# many steps we save. So we group the test set by source length.

# %% tags=["hide-input"]
if chapter.scale != "toy":
    sources, references = zip(*corpus.test, strict=True)
    edges = chapter.choose(toy=(), laptop=(8, 11, 15, 20), full=(10, 20, 30, 40, 50))
    bins = np.searchsorted(edges, [len(line.split()) for line in sources])
    name_prefixes = ("Transformer greedy", "NAT", "RecoverSAT")
    timed_setups = {name: setups[name] for name in setups if name.startswith(name_prefixes)}
    latencies = []
    for bin_index in np.unique(bins):
        indices = np.flatnonzero(bins == bin_index)[: latency_sample_count // 5]
        latencies.append(measure_latencies(timed_setups, [sources[i] for i in indices]))
    for name in timed_setups:
        scores = by_length(sources, outputs[name], references, corpus.tgt_lang, edges=edges)
        curves = {
            "words": [f"{words}\n({count})" for words, (count, _) in scores.items()],
            "bleus": [score.bleu for _, score in scores.values()],
            "speedups": [s["Transformer greedy"].sum() / s[name].sum() for s in latencies],
        }
        chapter.record(name, corpus, "test", experiment="length", **curves)

figure, panels = plots.create_figure(2, height=3.3, width=8)
for axes, measure, title in zip(panels, ("bleus", "speedups"), ("BLEU", "speed-up"), strict=True):
    for name, row in chapter.recorded_rows("length").items():
        axes.plot(row["words"], row[measure], marker="o", label=name)
    axes.set(xlabel="source words (sentences)", ylabel=title)
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, fontsize=8)
chapter.show(
    figure,
    "length",
    "Recorded. With five or ten segments, the speed-up grows with length up to 20 words.",
    alt="BLEU and speed-up for five ranges of source length. NAT's BLEU falls furthest on long "
    "sentences. RecoverSAT's speed-up rises slightly with length, and NAT's rises steeply.",
)

# %% [markdown]
# The effect is there, but modest. NAT's speed-up grows fastest, because it always takes one pass,
# and its quality falls furthest. RecoverSAT with up to five segments stays within about three and a
# half BLEU of the teacher at every length. The last group has only 26 sentences, so do not read
# much into it.
#
# ## Ablation study on real text
#
# Finally we repeat our ablation on Multi30k, with five segments and half as many updates, and
# compare on the validation set. We also force a repetition in 500 of its sentences. `repaired` is
# the fraction in which the forced segment deletes itself, and `deleting` is the fraction of
# sentences with a DEL when nothing is forced.
#
# **Predict before you read on.** Which costs more BLEU: never splitting at random, or never showing
# a repetition?

# %% tags=["hide-input"]
COLUMNS = "steps", "Rep", "Mis", "deleting", "repaired"
if chapter.scale != "toy":
    architecture = teacher.translator().model.settings.architecture
    ABLATIONS = {
        "RecoverSAT": {},
        "p = 0, equal cuts": {"random_cuts": 0.0},
        "q = 0, no deletion": {"repeat_rate": 0.0},
        "p = 1, random cuts": {"anneal_cuts": False},
        "No weights from the teacher": architecture | {"inherit": "off"},
    }
    budget = {"steps": 1400, "valid_every": 1400} if chapter.scale == "laptop" else {}
    variants = {
        name: train_student(segments=K, **overrides | budget)
        for name, overrides in ABLATIONS.items()
    }
    setups = {"Transformer greedy": setups["Transformer greedy"]}
    setups |= {name: (variant, GREEDY) for name, variant in variants.items()}
    outputs, measures = benchmark_decoding(setups, corpus, "valid", 1)
    del outputs["Transformer greedy"]
    for name, variant in variants.items():
        decoded = [force_repetition(variant, line) for line, _ in corpus.valid[:500]]
        measures["deleting"][name] = np.mean(
            [any("<delete>" in segment for segment in unforced) for unforced, _ in decoded]
        )
        measures["repaired"][name] = np.mean(["<delete>" in forced[1] for _, forced in decoded])
    chapter.evaluate("parts", outputs, corpus, "valid", **{key: measures[key] for key in COLUMNS})

chapter.show_recorded_scores("parts", *COLUMNS)

# %% [markdown]
# Random splits matter most. Without them the model loses nearly four BLEU, and both repeats and
# omits more tokens. With nothing but random splits, BLEU is about the same as with annealing and
# chrF is lower, but decoding takes eight steps in place of five or six. So annealing keeps the
# quality of one extreme and most of the speed of the other. Starting from the teacher's weights is
# worth two BLEU at this budget.
#
# Deletion does what it was designed for: nearly every forced repetition is removed, against none
# with $q=0$, and Rep is lower. Yet BLEU does not detect a difference. Mis is a little higher with
# deletion, and the model deletes a segment in nearly half of all sentences, so it may be discarding
# correct tokens too. A smaller $q$ might do better. We did not sweep $q$: we tried only 0 and 0.5,
# so this result says nothing about the best value, or about what deletion is worth there.
#
# ## Scale up
#
# `--scale full` has the settings of the authors' code, in which only the encoder and the embeddings
# are initialized from the teacher. We have not run it.

# %% tags=["hide-input"]
SHOWN = "width", "feed_forward", "decoder_layers", "batch_tokens", "steps"
table(
    [
        {"corpus": name} | {key: f"{settings[key]:,}" for key in SHOWN}
        for name, settings in RECOVERSAT_PAPER_SETTINGS.items()
    ],
    "The settings of the teacher and of its students at full scale.",
)

# %% [markdown]
# ```bash
# nmt train --train pairs.de pairs.en --teacher big --preset recoversat --segments 5 --out quick
# nmt translate quick < test.de
# python chapters/20_recoversat.py --scale full --dry-run
# ```
#
# ## Limits
#
# RecoverSAT can delete a whole segment or extend one, but cannot revise a token, as mask-predict
# can. It is trained only on exact repetitions, so two segments that say the same thing in different
# words may both survive. $K$ is fixed at training time, and the search is greedy.
#
# Each recorded row is one seed of a small model, timed on one CPU core. The students start from all
# of the teacher's weights, and so have had more training than it has. Rep varies a great deal
# between runs: five segments have about 30 in the main comparison and about 0 in the ablation,
# which differs in both its budget and its split. We could not check our definitions of Rep and Mis
# against the paper's, so compare them between our rows only. `repaired` counts deletions, and does
# not check that the remaining sentence is complete.
#
# ## Summary
#
# - RecoverSAT generates $K$ segments in parallel, so that conditionally independent tokens are far
#   apart and adjacent tokens are generated in order.
# - One attention mask, which compares positions within segments, makes teacher forcing match
#   decoding.
# - Dynamic termination prevents missing tokens, and is learnt from random splits. Segment deletion
#   removes repetitions, and is learnt from pseudo-repetitions.
# - The longest segment determines the latency, so training anneals from random to equal splits.
# - A mechanism can work, as deletion does, without raising BLEU.
#
# ## Exercises
#
# 1. **Pencil.** A target has 20 tokens. How many steps does it take with five equal segments, and
#    how many at best if one of the five is deleted? What is the most that ten segments could gain
#    over five?
# 2. **Random splits.** Sample many random splits of 20 tokens into five segments. How long is the
#    longest segment on average?
# 3. **One segment.** Show that with $K = 1$ the mask is the causal mask.
# 4. **No segment embeddings.** Set the segment embeddings of an untrained model to zero, and
#    compare the hidden states of the first step. What would greedy decoding do?
# 5. **Open.** RecoverSAT searches greedily. What would a beam search have to keep track of?
#
# Worked answers are in the [solutions](solutions/20_recoversat.py).
#
# ## Reading
#
# - Ran, Lin, Li and Zhou (2020), [*Learning to Recover from Multi-Modality Errors for
#   Non-Autoregressive Neural Machine Translation*](https://aclanthology.org/2020.acl-main.277/).
#   The method, with results on larger corpora.
# - Gu, Wang and Zhao (2019), [*Levenshtein Transformer*](https://arxiv.org/abs/1905.11006). Another
#   model that learns to delete, and also to insert.
# - Helcl, Haddow and Birch (2022), [*Non-Autoregressive Machine Translation: It's Not as Fast as it
#   Seems*](https://aclanthology.org/2022.naacl-main.129/). How to evaluate speed realistically.
