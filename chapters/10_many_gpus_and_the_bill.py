# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Data parallelism and the cost of training
#
# **What does it take to train a system that wins a competition, and can we know before we pay?**
#
# Our models have trained in a minute. One model of the Tohoku-AIP-NTT system, which came first
# (counting statistical ties) at the WMT20 translation competition, took a day on sixteen GPUs, and
# the team needed thirty-two such models. At that size you cannot find out what a run costs by
# trying it. In this chapter you will
#
# - build the algorithm with which many devices add up their gradients, and show that together they
#   compute the same update as one device;
# - count a Transformer's arithmetic and memory by hand, and check both counts;
# - trade one for the other with activation checkpointing, and see what 16-bit numbers can and
#   cannot hold;
# - turn a model's shape into hours and money.
#
# You need chapters 5 and 7. The toy run takes under a minute, and the `laptop` run about four. It
# needs no GPU, and *nothing in this chapter has been run on one*. Every GPU figure is either our
# estimate or another team's report, and is labelled as such.

# %%
SCALE = "toy"  # or "laptop" or "full"; a script takes --scale

import copy
import os
import socket
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nmt_core import cost
from nmt_core.course import Chapter, diagrams, note, plots, table
from nmt_core.course.diagrams import Canvas, Role
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import PAD
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.transformer import Transformer, count_transformer_flops
from nmt_core.settings.cost import GPUS
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.paper_presets import PAPER_PRESETS
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.memory import enable_activation_checkpointing, measure_activation_bytes
from nmt_core.training.run import Run
from nmt_core.training.trainer import Trainer
from nmt_core.training.usage import format_duration

chapter = Chapter("10_many_gpus_and_the_bill", SCALE)
corpus_name, run_settings = chapter.plan(
    toy=("toy", {"steps": 200, "width": 64, "subword_type": "bpe"}),
    laptop=("multi30k", {"steps": 400, "width": 128}),
    full=("wmt14-en-de", {"preset": "wmt14-base"}),
    runs=12,  # at full scale, the largest of three models costs ten of these
)
_ = torch.manual_seed(chapter.seed)

# %% [markdown]
# ## The limits of one GPU
#
# The preset `wmt20` is that team's baseline model, though some of its hyperparameters are
# [unverified](../docs/scaling.md#the-papers-presets). Let us ask what it would take on one V100,
# the GPU that they used. `cost` trains nothing. By the end of the chapter you will know where each
# line of its answer comes from.

# %%
one_v100 = cost(preset="wmt20", gpu="v100")
print(one_v100)

# %% [markdown]
# That is over two weeks for one model, and every mistake in a hyperparameter costs as much again.
# The 32 models would take well over a year. The work must be divided among devices.
#
# ## Data parallelism
#
# [Chapter 7](07_optimisation.py) split a large batch into micro-batches and added up their
# gradients one after another, which is gradient accumulation. No micro-batch needs the result of
# another, so nothing says that one device must do them all. Give every device a copy of the model
# and different micro-batches, and let them work at the same time. This is **data parallelism**.
#
# Each device is driven by its own process. The number of processes $R$ is the **world size**, and
# each has an index from 0 to $R - 1$, its **rank**. (People also call the process itself a rank.) A
# rank's copy of the model is a **replica**, and its part of the batch is a **shard**.
#
# After the backward pass, each rank holds the gradient of its own shard only. If each now updated
# its parameters, we would have $R$ different models. So first they add their gradients, and every
# rank receives the sum. This operation is an **all-reduce**: "reduce" because many tensors become
# one, and "all" because every rank gets the result. The replicas start equal and apply the same
# gradient with the same optimizer, so they stay equal, and the parameters themselves never need to
# be sent.

# %% tags=["hide-input"]
chapter.show(
    diagrams.draw_data_parallelism(),
    "data_parallelism",
    "The ranks work independently except at the all-reduce, which keeps their replicas equal.",
    alt="Three ranks side by side. Each runs a model replica and a backward pass on its own "
    "batches. One all-reduce block spans all three, followed by an optimizer step on each.",
)

# %% [markdown]
# What exactly should be added? The loss that we minimize is the mean cross-entropy per target
# token. Let rank $r$ hold $N_r$ target tokens, and let $L_r$ be the *sum* of their losses. With
# parameters $\theta$, the gradient $g$ of the whole batch is
#
# $$
# g = \nabla_\theta \frac{\sum_r L_r}{N} = \sum_{r=0}^{R-1} g_r,
# \qquad g_r = \frac{\nabla_\theta L_r}{N}, \qquad N = \sum_{r=0}^{R-1} N_r
# $$
#
# because the gradient of a sum is the sum of the gradients. Each rank must divide by the *global*
# token count $N$, so the ranks exchange that one number first.
#
# It is tempting to let each rank take its own mean, and then to average the ranks. Try that with
# two. Rank 0 has 10 tokens with a mean loss of 4, and rank 1 has 30 tokens with a mean loss of 2.
# The mean per token is $(40 + 60) / 40 = 2.5$, but the mean of the two means is 3: each of rank 0's
# tokens has counted three times as much as one of rank 1's. Image classifiers never notice this,
# since all their shards are the same size. Sentences have different lengths, so we would.
#
# ## Ring all-reduce
#
# The obvious all-reduce sends every gradient to rank 0, which adds them and sends the sum back.
# With $P$ parameters, rank 0 then receives $(R - 1) P$ numbers and sends as many. The `wmt20`
# gradient is 2 GB, so with sixteen ranks that is 30 GB each way through one network link, while the
# other links are nearly idle. The more devices we add, the longer they wait.
#
# **Ring all-reduce** uses all the links equally. Arrange the ranks in a circle, where each sends
# only to the next, and cut every gradient into $R$ chunks. There are two phases of $R - 1$ steps
# each.
#
# 1. In the **reduce-scatter**, each rank sends one chunk to its neighbour, which *adds* it to its
#    own copy of that chunk, and passes the partial sum on in the next step. At the end, each rank
#    has the complete sum of one chunk.
# 2. In the **all-gather**, the completed chunks travel round the ring again. This time the
#    neighbour *overwrites* its copy. At the end, every rank has them all.
#
# Here are three ranks with gradients of three numbers, so that a chunk is one number. They are
# ones, tens and hundreds, so the digits of a sum show whose gradients it contains.

# %% tags=["hide-input"]
RING_STATES = {
    "start": ["1 2 3", "10 20 30", "100 200 300"],
    "reduce-scatter, step 0": ["1 2 303", "11 20 30", "100 220 300"],
    "reduce-scatter, step 1": ["1 222 303", "11 20 333", "111 220 300"],
    "all-gather, step 0": ["111 222 303", "11 222 333", "111 220 333"],
    "all-gather, step 1": ["111 222 333"] * 3,
}
canvas = Canvas(300)
rank_xs = [260, 445, 630]
rank_boxes = [
    canvas.add_block(x, 50, f"rank {rank}", Role.LAYER, 110) for rank, x in enumerate(rank_xs)
]
canvas.connect_boxes(*rank_boxes)
canvas.add_arrow(rank_boxes[2], rank_boxes[0], via=[(630, 14), (260, 14)])
previous_state = RING_STATES["start"]
for row_index, (label, state) in enumerate(RING_STATES.items()):
    y = 100 + 36 * row_index
    canvas.add_text(12, y, label, "left")
    for x, buffer, previous_buffer in zip(rank_xs, state, previous_state, strict=True):
        for index, value in enumerate(buffer.split()):
            role = None if value == previous_buffer.split()[index] else Role.ATTENTION
            is_complete = value in ("111", "222", "333")
            canvas.add_token(
                x + 50 * (index - 1), y, value, Role.OUTPUT if is_complete else role, 46
            )
    previous_state = state
canvas.add_footnote(
    "Each row shows the buffers after a step. Orange: a new partial sum. Green: complete."
)
chapter.show(
    canvas.figure,
    "ring",
    "After two steps each rank has one complete sum, and after two more it has all three.",
    alt="Three ranks in a ring hold 1 2 3, 10 20 30 and 100 200 300. Four rows show partial "
    "sums moving to the next rank, until every rank holds 111 222 333.",
)

# %% [markdown]
# Follow the first column. Rank 0 sends its 1 to rank 1, which makes 11. Rank 1 sends that to rank
# 2, which makes 111. The finished sum then goes on to rank 0 and to rank 1. The other two columns
# do the same at the same time, each starting from another rank, so no link is ever idle.
#
# In step $k$ of the reduce-scatter, rank $r$ sends chunk $(r - k) \bmod R$. It ends up with the
# complete chunk $r + 1$, so in step $k$ of the all-gather it sends chunk $(r + 1 - k) \bmod R$. We
# need no network to build this. A list with one buffer for each rank will do, and we count the
# numbers that each rank sends.


# %%
def ring_all_reduce(buffers):
    """Sum `buffers`, one tensor [P] per rank, in place. Return the numbers sent by each rank."""
    world_size = len(buffers)
    chunks = [buffer.tensor_split(world_size) for buffer in buffers]  # views: [rank][chunk]
    sent_counts = [0] * world_size
    for phase, offset in (("reduce-scatter", 0), ("all-gather", 1)):
        for step in range(world_size - 1):
            for rank in range(world_size):  # real ranks do this simultaneously
                index = (rank + offset - step) % world_size
                message = chunks[rank][index]  # [P / R]
                destination = chunks[(rank + 1) % world_size][index]
                if phase == "reduce-scatter":
                    destination.add_(message)
                else:
                    destination.copy_(message)
                sent_counts[rank] += message.numel()
    return sent_counts


buffers = [torch.tensor([1, 2, 3]) * scale for scale in (1, 10, 100)]
ring_all_reduce(buffers)
assert all(buffer.tolist() == [111, 222, 333] for buffer in buffers)

for world_size in (2, 4, 16, 64):
    buffers = [torch.randn(6400, dtype=torch.float64) for _ in range(world_size)]
    expected_sum = torch.stack(buffers).sum(dim=0)
    sent_counts = ring_all_reduce(buffers)
    for buffer in buffers:
        torch.testing.assert_close(buffer, expected_sum)
    print(f"world size {world_size:2}: each rank sends {max(sent_counts) / 6400:.2f} gradients")

# %% [markdown]
# Each rank sends $2 (R - 1)$ chunks of $P / R$ numbers. With $b$ bytes for each number and links
# that carry $\beta$ bytes a second, an all-reduce takes
#
# $$
# t_\text{all-reduce} = 2 \, \frac{R - 1}{R} \cdot \frac{b P}{\beta} < \frac{2 b P}{\beta}
# $$
#
# However many ranks there are, none sends more than two gradients' worth. What does grow is the
# number of steps, each with a fixed latency that the formula leaves out, so very large clusters
# also use trees. Notice too that the batch size does not appear. The ranks exchange one gradient
# for each update whether it came from a thousand tokens or a million, so a large batch is what
# keeps many GPUs computing and not waiting.
#
# ## Sharded gradients equal one large batch
#
# Now we put the pieces together on a real Transformer. Six sentence pairs of random tokens go to
# three ranks, deliberately unevenly. Each replica computes $g_r$ from its shard, with `token_count`
# as $N$, and flattens it into one vector of $P$ numbers for our ring.

# %%
VOCAB_SIZE = 50
model = Transformer(TransformerSettings(width=16, feed_forward=32, dropout=0.0), VOCAB_SIZE)

lengths = torch.tensor([2, 3, 5, 6, 11, 12])
is_padding = torch.arange(12) >= lengths[:, None]  # [B, T]
sources, targets = torch.randint(10, VOCAB_SIZE, (2, 6, 12)).masked_fill(is_padding, PAD).numpy()
large_batch = TranslationBatch.collate(sources, targets)
shards = [TranslationBatch.collate(sources[i : i + 2], targets[i : i + 2]) for i in (0, 2, 4)]


def flatten_gradients(model):
    """Return the gradients of all parameters of `model` as one vector [P]."""
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compute_gradient(replica, batch, token_count):
    """Return the gradient [P] of the summed loss on `batch`, divided by `token_count`."""
    hidden = replica(batch.source, batch.decoder_input_ids)  # [B, T, D]
    log_probs = replica.head(hidden).flatten(0, 1)[batch.label_indices]  # [N_r, V], no padding
    summed_loss = nn.functional.nll_loss(log_probs, batch.labels, reduction="sum")
    replica.zero_grad()
    (summed_loss / token_count).backward()
    return flatten_gradients(replica)


token_count = sum(shard.tokens for shard in shards)  # N
replicas = [copy.deepcopy(model) for _ in shards]
gradients = [
    compute_gradient(replica, shard, token_count)
    for replica, shard in zip(replicas, shards, strict=True)
]
ring_all_reduce(gradients)

expected_gradient = compute_gradient(model, large_batch, token_count)
for gradient in gradients:
    torch.testing.assert_close(gradient, expected_gradient)
print("tokens on each rank:", [shard.tokens for shard in shards])

# %% [markdown]
# Every rank now holds the gradient that one device would have computed from all six pairs. The
# library's trainer, given the same shards as micro-batches, gets it too. The mean of means does
# not.

# %%
trainer = Trainer(copy.deepcopy(model), CrossEntropy(), None, TrainingSettings(steps=1))
trainer.accumulate_gradients(shards)
torch.testing.assert_close(flatten_gradients(trainer.model), gradients[0])

local_means = [compute_gradient(model, shard, shard.tokens) for shard in shards]
mean_of_means = torch.stack(local_means).mean(dim=0)
relative_error = (mean_of_means - expected_gradient).norm() / expected_gradient.norm()
print(f"relative error of the mean of means: {relative_error:.0%}")
assert relative_error > 0.1

# %% [markdown]
# So data parallelism is gradient accumulation, spread over devices instead of over time. The two
# combine freely: the `wmt20` batch of 512,000 tokens is 64 micro-batches of 8,000 on one GPU, or
# four on each of sixteen. In this library `--batch-tokens` is always the total, so a run that loses
# a machine can resume with fewer and still see the same batches.
#
# The library's `all_reduce_grads` in [`distributed.py`](../nmt_core/distributed.py) flattens the
# gradients as we did, and calls `torch.distributed.all_reduce`. A backend does the sending: NCCL
# between NVIDIA GPUs, and Gloo between CPUs. PyTorch's `DistributedDataParallel` wrapper, known as
# DDP, goes one step further. It starts to reduce the last layers' gradients while the backward pass
# is still working on the first, which hides much of the communication. It also *averages* over
# ranks, so with DDP you multiply $g_r$ by $R$.
#
# ## Experiment: two processes with torchrun
#
# `torchrun` starts one process for each rank and tells each its rank and the world size. The
# processes need not have GPUs, so we can run the real thing here: one training command, first as a
# single process and then as two. This time dropout is on.
#
# **Predict before you read on.** Will the two runs give similar losses, or the same?


# %% tags=["hide-input"]
def train_with_world_size(world_size, output_directory):
    """Train in `world_size` new processes, and return the logged (step, loss) pairs."""
    command = [sys.executable]
    if world_size > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:  # finds a free port
            port = server.getsockname()[1]
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = (
        "-m nmt_core train --data toy --device cpu --steps 40 --width 32 --subword-type bpe "
        "--batch-tokens 512 --device-tokens 256 --dropout 0.1 --valid-every 40"
    )
    command += [*arguments.split(), "--seed", str(chapter.seed), "--out", output_directory]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC")
    }
    environment["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # the loopback interface
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return np.array([(entry["step"], entry["loss"]) for entry in Run(output_directory).log()])


with TemporaryDirectory() as directory:
    one_rank_log, two_rank_log = chapter.ranks.run_on_main_process(
        lambda: [train_with_world_size(size, Path(directory, str(size))) for size in (1, 2)]
    )
assert np.allclose(one_rank_log, two_rank_log, atol=0.01)
table(
    [
        {"update": int(step), "world size 1": f"{loss:.4f}", "world size 2": f"{other_loss:.4f}"}
        for (step, loss), (_, other_loss) in zip(one_rank_log, two_rank_log, strict=True)
    ],
    "Training loss in nats per token, computed here on the synthetic corpus.",
)

# %% [markdown]
# They are the same, up to rounding. Floating-point addition depends slightly on its order, so a
# long run can drift, but nothing else differs. Even the dropout masks agree, because the library
# seeds each micro-batch by its index in the update and not by the rank that runs it. (If the world
# size does not divide the number of micro-batches, the remaining ones are split by rows, and get
# other masks.) On eight GPUs the command has the same form:
#
# ```bash
# torchrun --nproc-per-node 8 -m nmt_core train --preset wmt14-base --data wmt14-en-de --out base
# ```
#
# ## Counting FLOPs
#
# More devices shorten the wait, but the total work stays the same. Its unit is the floating-point
# operation, or **FLOP**: one addition or one multiplication. We write FLOPs for the plural, and
# FLOP/s for a speed.
#
# Nearly all of a Transformer's work is matrix products. The product of an $m \times k$ and a
# $k \times n$ matrix has $m n$ entries, each of which takes $k$ multiplications and $k$ additions,
# so it costs $2 m k n$ FLOPs. We count these products and ignore the rest, such as softmax, layer
# normalization and embedding lookup.
#
# Take one sentence pair with $S$ source and $T$ target tokens, a width $D$, a feed-forward size $F$
# and a vocabulary of $V$. An attention block with $n_q$ queries and $n_k$ keys projects the queries
# and the output ($2 n_q D^2$ each), and the keys and values ($2 n_k D^2$ each). It then has two
# products without parameters, the scores and the weighted sum of values, at $2 n_q n_k D$ each. The
# number of heads cancels, since $H$ heads each have the width $D / H$. A feed-forward network on
# $n$ tokens has two products of $2 n D F$. So
#
# $$
# \begin{aligned}
# \text{attn}(n_q, n_k) &= 4 n_q D^2 + 4 n_k D^2 + 4 n_q n_k D,
# \qquad \text{ffn}(n) = 4 n D F \\
# C_\text{forward} &= L_\text{enc} \left[ \text{attn}(S, S) + \text{ffn}(S) \right] \\
# &\quad + L_\text{dec} \left[ \text{attn}(T, T) + \text{attn}(T, S) + \text{ffn}(T) \right]
# + 2 T D V
# \end{aligned}
# $$
#
# where $L_\text{enc}$ and $L_\text{dec}$ count the layers, and the last term is the output layer.
#
# The backward pass costs twice that. For each product $Y = X W$, it needs the gradient of the
# input, $\nabla_X = \nabla_Y W^\top$, to pass on to the layer below, and that of the parameters,
# $\nabla_W = X^\top \nabla_Y$. Both products are as large as the forward one. Training on the pair
# therefore takes $3 \, C_\text{forward}$. We can check this exactly, because PyTorch can count the
# products that it really executes.


# %%
def count_forward_flops(settings, vocab_size, source_length, target_length):
    """Return the FLOPs of the matrix products in a forward pass over one sentence pair."""
    width = settings.width

    def count_attention(query_count, key_count):
        projections = 4 * query_count * width**2 + 4 * key_count * width**2
        return projections + 4 * query_count * key_count * width

    def count_feed_forward(length):
        return 4 * length * width * settings.feed_forward

    encoder_layer = count_attention(source_length, source_length)
    encoder_layer += count_feed_forward(source_length)
    decoder_layer = count_attention(target_length, target_length)
    decoder_layer += count_attention(target_length, source_length)
    decoder_layer += count_feed_forward(target_length)
    layers = settings.encoder_layers * encoder_layer + settings.decoder_layers * decoder_layer
    return layers + 2 * target_length * width * vocab_size


source, decoder_input_ids = torch.randint(10, 50, (1, 20)), torch.randint(10, 50, (1, 25))
with FlopCounterMode(display=False) as counter:
    model.head(model(source, decoder_input_ids)).sum().backward()

training_flops = 3 * count_forward_flops(model.settings, VOCAB_SIZE, 20, 25)
print(f"by hand: {training_flops:,}; counted by PyTorch: {counter.get_total_flops():,}")
assert training_flops == counter.get_total_flops()
assert training_flops == model.count_training_flops(VOCAB_SIZE, 20, 25)  # the library's count

# %% [markdown]
# Apart from the term $4 n_q n_k D$, every product costs two FLOPs for each parameter and each token
# that passes through it, and four more on the way back. That gives the rule that everybody quotes.
# To train $P$ parameters on $N$ tokens in all takes
#
# $$
# C \approx 6 P N
# $$
#
# The rule comes from language models, where every token meets every parameter. In a translation
# model a source token passes through the encoder, and a target token through the decoder, so it
# takes one of each to meet all the parameters once. $N$ must count *one side only*; adding both
# doubles the estimate. Input embeddings are looked up and not multiplied, so leave them out of $P$
# unless they are tied to the output layer. For `wmt20`, that leaves 448 million of the 514 million
# parameters, and 40,000 updates of 512,000 tokens make
# $6 \times 448 \cdot 10^6 \times 2.05 \cdot 10^{10} = 5.5 \cdot 10^{19}$ FLOPs. Compare the first
# cell's answer.
#
# May we really ignore the attention scores, which are famous for being quadratic in the length?

# %% tags=["hide-input"]
ARCHITECTURES = {
    "width 96, 2 + 1 layers": (TransformerSettings(96, 2, 1, feed_forward=192), 6000),
    "Transformer big": (TransformerSettings(1024, 6, 6, feed_forward=4096), 37_000),
}
sentence_lengths = np.geomspace(10, 10_000, 30)
figure, panels = plots.create_figure(2, height=2.7)
for axes, (title, (settings, vocab_size)) in zip(panels, ARCHITECTURES.items(), strict=True):
    total_flops = count_transformer_flops(settings, vocab_size, sentence_lengths, sentence_lengths)
    output_flops = 2 * sentence_lengths * settings.width * vocab_size
    attention_count = settings.encoder_layers + 2 * settings.decoder_layers
    score_flops = 4 * sentence_lengths**2 * settings.width * attention_count
    parts = {
        "projections and feed-forward": total_flops - output_flops - score_flops,
        "output layer": output_flops,
        "attention scores and sums": score_flops,
    }
    percentages = [100 * part / total_flops for part in parts.values()]
    axes.stackplot(sentence_lengths, percentages, labels=parts)
    plots.set_log_ticks(axes, [10, 100, 1000, 10_000])
    axes.set(title=title, xlabel="tokens in a sentence", ylabel="% of the FLOPs")
    axes.margins(0)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
chapter.show(
    figure,
    "flop_fractions",
    "At sentence lengths the quadratic term is small. A small model is mostly its output layer.",
    alt="Two stacked area charts of FLOPs against length. The attention scores are a thin band "
    "below 100 tokens, and more than half at 10,000.",
)

# %% [markdown]
# For sentences we may. The scores overtake an attention block's own projections only when the
# length exceeds $2 D$, which for a large model means whole documents.
#
# ## Training memory
#
# FLOPs decide how long a run takes. Memory decides whether it starts at all. A 32-bit number takes
# four bytes, and training keeps five numbers for each parameter: its value, its gradient, Adam's
# two moments, and in this library its value at the best validation so far. (With several ranks, the
# flattened gradient is a sixth.)
#
# On top come the **activations**, the intermediate results of the forward pass. We have just seen
# why they must be kept: $\nabla_W = X^\top \nabla_Y$ needs the layer's input $X$. If a model saves
# $a$ bytes of activations for each token, and a micro-batch has $n$ tokens, a device needs about
#
# $$
# M = 20 P + n \, (a + 12 V) \quad \text{bytes}
# $$
#
# where $12 V$ stands for the logits, their softmax and its gradient. For `wmt20` the first term is
# 10 GB, for a model whose file is 2 GB. The second term we can control. Halving the micro-batch
# halves it, and gradient accumulation keeps the update the same. But very small micro-batches leave
# a GPU partly idle, so there is another remedy.
#
# ### Activation checkpointing
#
# Do not keep what you can compute again. With **activation checkpointing**, also called gradient
# checkpointing, the forward pass saves only the input of each layer. When the backward pass reaches
# a layer, it runs that layer forward once more to recover the activations inside it, uses them, and
# frees them. (This has nothing to do with the checkpoint files of a run.) Here it is for our
# model's encoder.


# %%
def backward_with_checkpointing(layers, x, mask, output_gradient):
    """Backpropagate `output_gradient` [B, S, D] through `layers`, saving only their inputs."""
    saved_inputs = []
    with torch.no_grad():  # saves no activations
        for layer in layers:
            saved_inputs.append(x)
            x = layer(x, mask)  # [B, S, D]
    for layer in reversed(layers):
        layer_input = saved_inputs.pop().detach().requires_grad_()
        layer(layer_input, mask).backward(output_gradient)  # the second forward pass
        output_gradient = layer_input.grad


x, output_gradient = torch.randn(2, 4, 10, 16)  # each [B, S, D]
mask = torch.ones(4, 1, 1, 10, dtype=torch.bool)
model.zero_grad()
manual, checkpointed = copy.deepcopy(model), copy.deepcopy(model)
backward_with_checkpointing(manual.encoder, x, mask, output_gradient)

enable_activation_checkpointing(checkpointed)
for label, variant in {"ordinary": model, "checkpointed": checkpointed}.items():
    hidden = x
    for layer in variant.encoder:
        hidden = layer(hidden, mask)
    hidden.backward(output_gradient)
    torch.testing.assert_close(
        flatten_gradients(variant.encoder), flatten_gradients(manual.encoder)
    )
    print(f"{label}: {measure_activation_bytes(variant, length=30):,.0f} bytes saved per token")

# %% [markdown]
# The gradients are the same, and $a$ has shrunk to a small fraction. The price is one more forward
# pass: four units of work instead of three, or a third more time. The library calls
# `torch.utils.checkpoint.checkpoint`, which also restores the random number generator before the
# second pass. Our version would sample new dropout masks there, and so differentiate another
# network than the one that computed the loss. Here are both remedies applied to the large model.

# %% tags=["hide-input"]
MEMORY_OPTIONS = {
    "micro-batches of 8,000 tokens": {},
    "micro-batches of 2,000 tokens": {"device_tokens": 2000},
    "8,000, with checkpointing": {"checkpoint_activations": True},
}
memory_rows = []
for label, options in MEMORY_OPTIONS.items():
    estimate = cost(preset="wmt20", gpu="v100", **options) if options else one_v100
    days = estimate.gpu_hours / 24
    memory_rows.append(
        {"wmt20": label, "GB": f"{estimate.gigabytes:.1f}", "V100-days": f"{days:.1f}"}
    )
table(memory_rows, "Estimated: memory in fp32, time in 16 bits. Small micro-batches are slower.")

# %% [markdown]
# Neither touches the $20 P$, and nor do more ranks, since each holds a whole replica. A model too
# large for that must be split: its optimizer state and parameters across the ranks, as in ZeRO
# (Rajbhandari et al. 2020), or its layers and matrices across devices, which is
# **model parallelism**. Both are beyond this library.
#
# ## Mixed precision and loss scaling
#
# A GPU multiplies 16-bit matrices far faster than 32-bit ones: the V100's specification gives 125
# against 15.7 TFLOP/s, where a TFLOP is $10^{12}$ FLOPs. They also take half the memory. But 16
# bits must be divided between the exponent, which sets the range, and the fraction, which sets the
# precision. The format fp16 has 5 exponent bits and 10 fraction bits. The format bf16 keeps the 8
# exponent bits of the 32-bit fp32, and so has only 7 left for the fraction. Two things go wrong.

# %%
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    parameter = torch.tensor(1.0, dtype=dtype)
    for _ in range(1000):
        parameter += 1e-4  # a small update
    small_gradient = torch.tensor(1e-8).to(dtype)
    print(f"{dtype!s:14}  1 + 1000 × 0.0001 = {parameter:.3f}   1e-8 becomes {small_gradient:.1e}")

# %% [markdown]
# In both 16-bit formats, a thousand small updates leave the parameter where it was. The next fp16
# number after 1 is about 1.001, so each sum rounds back to 1. **Mixed precision** training
# therefore uses 16 bits only where it pays, in the matrix products and the activations, and keeps
# the parameters and the optimizer in fp32. In PyTorch, `torch.autocast` chooses the format for each
# operation.
#
# The second failure is fp16's alone: a small gradient rounds to zero, which is called underflow.
# Such gradients are common, since we divide the loss by hundreds of thousands of tokens.
# **Loss scaling** multiplies the loss $L$ by a large factor $s$ before the backward pass. Every
# gradient grows by the same factor, and we divide it out again once the result is in fp32:
#
# $$
# g = \frac{1}{s} \, \nabla_\theta (s L)
# $$


# %%
def compute_fp16_gradient(loss_scale):
    """Return the derivative of 1e-8 × parameter, backpropagated through an fp16 activation."""
    parameter = torch.tensor(1.0, requires_grad=True)  # fp32
    activation = parameter.half()
    loss = 1e-8 * activation.float()
    (loss_scale * loss).backward()
    return parameter.grad.item() / loss_scale


for loss_scale in (1, 2**10, 2**50):
    print(f"loss scale {loss_scale:.0e}: gradient {compute_fp16_gradient(loss_scale):.2e}")
assert compute_fp16_gradient(1) == 0
assert np.isclose(compute_fp16_gradient(2**10), 1e-8, rtol=0.01, atol=0)

# %% [markdown]
# Too small a scale loses the gradient, and too large a one overflows fp16's maximum of 65,504. So
# $s$ adapts. The library starts at 1,024. When a gradient overflows it skips the update and halves
# $s$, and otherwise it lets $s$ double over 1,000 updates. The range of bf16 needs none of this, so
# bf16 is the default on GPUs that support it, which the V100 does not.
#
# You will meet the techniques of this chapter under these names:
#
# | This library | PyTorch | transformers | fairseq |
# |---|---|---|---|
# | `--device-tokens` | repeated `backward()` | `gradient_accumulation_steps` | `--update-freq` |
# | `--checkpoint-activations` | `checkpoint` | `gradient_checkpointing` | as ours |
# | `--precision` | `autocast`, `GradScaler` | `fp16`, `bf16` | `--fp16` |
#
# ## Model FLOPs utilization
#
# We know the work $C$, and the manufacturer quotes a peak speed. No real run sustains that peak,
# because it must also normalize, move memory, process padding and wait for other ranks. The
# fraction that it does reach is its **model FLOPs utilization**, or MFU. For a run that takes $t$
# seconds on $R$ devices,
#
# $$
# \text{MFU} = \frac{C}{t \cdot R \cdot \text{peak}}
# \qquad \text{and so} \qquad
# t = \frac{C}{\text{MFU} \cdot R \cdot \text{peak}}
# $$
#
# Only the FLOPs that the model needs count in $C$. Recomputed activations do not, so checkpointing
# lowers the MFU. Let us measure it on this CPU, taking the speed of one large matrix product as the
# peak.


# %%
def measure_seconds(function):
    """Return the shortest of five timings of `function`."""
    return min(timeit.repeat(function, number=1, repeat=5))


matrix = torch.randn(512, 512)
peak_flops_per_second = 2 * 512**3 / measure_seconds(lambda: matrix @ matrix)

token_ids = torch.randint(10, VOCAB_SIZE, (16, 20)).numpy()  # 16 pairs of 20 tokens
batch = TranslationBatch.collate(token_ids, token_ids)
for width in (16, 64, 256):
    settings = TransformerSettings(width, 1, 1, feed_forward=4 * width, dropout=0.0)
    replica = Transformer(settings, VOCAB_SIZE)
    seconds = measure_seconds(partial(compute_gradient, replica, batch, batch.tokens))
    flops = 16 * 3 * count_forward_flops(settings, VOCAB_SIZE, 20, 20)
    print(f"width {width:3}: MFU {flops / seconds / peak_flops_per_second:.0%}")

# %% [markdown]
# The values depend on your machine and on what else it is doing, but expect them to rise with the
# width. The matrix products grow as $D^2$, while the work that we did not count grows as $D$ or not
# at all. A GPU needs still larger matrices to keep busy, so a small model can waste most of one.
#
# `cost` assumes an MFU of 0.3 on a GPU (`--utilisation`), and that is the weak point of its
# estimates. When the machine is at hand, do not assume: with `calibrate`, it times a few seconds of
# real updates. The recorded run made both kinds of prediction for three models on Multi30k, and
# then trained them.

# %% tags=["hide-input"]
SMALL = {"width": 64, "encoder_layers": 2, "decoder_layers": 1, "steps": 1000}
LARGE = {"width": 256, "encoder_layers": 4, "decoder_layers": 2, "steps": 200}
sizes = chapter.choose(
    toy={},
    laptop={"small": SMALL, "medium": run_settings, "large": LARGE},
    full={"small": {"preset": "iwslt14"}, "medium": run_settings, "large": {"preset": "wmt14-big"}},
)
if sizes:
    corpus = chapter.corpus(corpus_name, "de", "en")
    runs, guessed, calibrated = {}, {}, {}
    for size, options in sizes.items():
        job = options | {"train": corpus.train, "valid": corpus.valid}
        job |= {"src_lang": "de", "tgt_lang": "en", "gpus": chapter.ranks.world_size}
        guessed[size] = 3600 * cost(gpu="here", **job).wall_hours
        calibrated[size] = 3600 * cost(calibrate=True, **job).wall_hours
        runs[size] = chapter.train(corpus, **options)
    run_flops = {size: run.record["result"]["flops"] for size, run in runs.items()}
    chapter.evaluate("time", runs, corpus, guessed=guessed, calibrated=calibrated, flops=run_flops)

time_rows = chapter.recorded_rows("time")
TIME_LABELS = {"guessed": "from FLOPs alone", "calibrated": "calibrated", "seconds": "measured"}
figure, axes = plots.create_figure(height=2.7, width=6)
for index, (key, label) in enumerate(TIME_LABELS.items()):
    heights = [row[key] for row in time_rows.values()]
    bars = axes.bar(np.arange(3) + index / 4, heights, 0.23, label=label)
    axes.bar_label(bars, fmt="{:.0f}", size=8)
tick_labels = [f"{row['parameters'] / 1e6:.1f}M parameters" for row in time_rows.values()]
axes.set_xticks(np.arange(3) + 0.25, tick_labels)
axes.set(ylabel="seconds")
figure.legend(loc="outside upper center", ncols=3)
max_error = max(abs(row["calibrated"] / row["seconds"] - 1) for row in time_rows.values())
chapter.show(
    figure,
    "time",
    f"Recorded on two CPU cores: the calibrated predictions are within {max_error:.0%}.",
    alt="Bars of predicted and measured seconds for three models. The calibrated bars match the "
    "measured ones. The prediction from FLOPs alone is too low for the largest model.",
)
chapter.show_recorded_scores("time", "steps", "guessed", "calibrated", "seconds")

# %% [markdown]
# On this CPU even the uncalibrated prediction is not bad, but that is no test, because the
# library's figure for a CPU's speed was chosen on it. It is the calibration that carries over to
# your machine. Do not compare the BLEU scores: the larger models had fewer updates.
#
# ## GPU-hours, money and energy
#
# Devices are rented by the hour, so cost is measured in **GPU-hours**, the number of GPUs times the
# hours for which they run. Multiply by the hourly price for money, and by the power of one device
# for energy. Ideally, twice the GPUs take half the time and cost the same.
#
# In a talk on the WMT20 system, its first author reports that one model took 16 V100-days: a day on
# a machine with sixteen of them, which could be rented for 60 USD an hour. That is 1,440 USD a
# model. There were eight models for each of four translation directions.

# %%
reported = cost(gpu="v100", gpu_days=16, gpus=16, models=32, usd_per_gpu_hour=60 / 16)
print(reported)
assert (reported.gpu_hours, reported.usd) == (12_288, 46_080)

implied_mfu = one_v100.flops / (16 * 24 * 3600 * GPUS["v100"].teraflops * 1e12)
note(
    f"From its shape alone we estimated {one_v100.gpu_hours / 24:.1f} V100-days for one model. "
    f"With our count of FLOPs, the reported 16 would mean an MFU of {implied_mfu:.0%}."
)

# %% [markdown]
# Do not be too impressed by the agreement. We could not check the preset's number of updates
# against the paper, and our MFU is a round guess, so two errors may have cancelled. Here are the
# same 32 models on newer GPUs.

# %% tags=["hide-input"]
gpu_rows = []
for gpu in ("v100", "a100", "h100"):
    estimate = cost(preset="wmt20", gpu=gpu, gpus=16, models=32)
    gpu_rows.append(
        {
            "GPU": gpu.upper(),
            "peak TFLOP/s": GPUS[gpu].teraflops,
            "USD an hour": f"{GPUS[gpu].usd_per_hour:.2f}",
            "time on sixteen": format_duration(estimate.wall_hours),
            "USD": f"{estimate.usd:,.0f}",
            "kWh": f"{estimate.kwh:,.0f}",
        }
    )
table(gpu_rows, "Estimated at an MFU of 30%. The V100's price is of 2020; the others are assumed.")

# %% [markdown]
# A faster GPU is often the cheaper one, since its speed rises by more than its price, provided that
# the model is large enough to keep it busy.
#
# ## Scaling up
#
# The same arithmetic holds far beyond translation. GPT-3, from the same year, has 175 billion
# parameters and was trained on 300 billion tokens. The rule $6 P N$ gives $3.15 \cdot 10^{23}$
# FLOPs, and its authors report $3.14 \cdot 10^{23}$.

# %% tags=["hide-input"]
largest_run = time_rows["large"]
points = {"our largest recorded run": (largest_run["parameters"], largest_run["flops"])}
for preset in PAPER_PRESETS:
    estimate = one_v100 if preset == "wmt20" else cost(preset=preset)
    points[preset] = estimate.parameters, estimate.flops
points["GPT-3"] = 175e9, 6 * 175e9 * 300e9

figure, axes = plots.create_figure(height=3.6)
axes.plot(*zip(*points.values(), strict=True), "o")
plots.set_log_ticks(axes, [1e6, 1e8, 1e10, 1e12])
plots.set_log_ticks(axes, [1e12, 1e15, 1e18, 1e21, 1e24], "y")
for label, point in points.items():
    axes.annotate(label, point, (7, -3), textcoords="offset points")
usd_per_flop = GPUS["h100"].usd_per_hour / (3600 * GPUS["h100"].teraflops * 1e12 * 0.3)
usd_axis = axes.secondary_yaxis(
    "right", (lambda flops: flops * usd_per_flop, lambda usd: usd / usd_per_flop)
)
usd_axis.set_yticks([0.001, 1, 1000, 1e6], ["0.001", "1", "1,000", "1,000,000"])
usd_axis.minorticks_off()
usd_axis.set(ylabel="estimated USD on H100s")
axes.set(xlabel="parameters", ylabel="FLOPs to train", xlim=(1e6, 1e12))
chapter.show(
    figure,
    "sizes",
    "Estimated. Larger models also train on more tokens, so cost grows faster than size.",
    alt="Training FLOPs against parameters on logarithmic axes. Six models span eleven orders of "
    "magnitude in FLOPs, from our recorded run to GPT-3.",
)

# %% [markdown]
# For a run of your own, ask first. Every finished run then reports what it really used.
#
# ```bash
# nmt cost --preset wmt14-big --gpu a100 --gpus 8 --usd-per-gpu-hour 1.5
# nmt cost --train my.de my.en --steps 20000 --calibrate
# torchrun --nproc-per-node 8 chapters/10_many_gpus_and_the_bill.py --scale full
# ```
#
# The last line would train three of the papers' models on WMT14. We have not run it. [Scaling
# up](../docs/scaling.md) covers several machines, Slurm, and what happens when one of them fails.
#
# ## Limits
#
# The FLOP count is exact for the matrix products, and the equality of gradients is tested with real
# processes on CPUs. The GPU memory, the MFU of 0.3 and the speed of mixed precision are unmeasured.
#
# The estimates assume that twice the devices take half the time, which holds only while the batch
# is large and the network fast. Every update also waits for its slowest rank. Nor can the batch
# grow for ever to suit more devices: beyond some size, a larger batch no longer reduces the number
# of updates that training needs.
#
# The energy is the GPUs' own power limit, without the rest of the machine or its cooling. And the
# money is for the final models alone. It leaves out back-translating hundreds of millions of
# sentences, and all the experiments that failed, which in research are often the larger part.
#
# ## Summary
#
# - Data parallelism gives each rank a replica and a shard, and sums the gradients by an all-reduce.
#   Divide by the global token count, and the update is that of one large batch.
# - In a ring all-reduce, no rank sends more than twice the gradient, whatever the world size.
# - Training takes about $6 P N$ FLOPs, where $N$ counts the tokens of one side.
# - Memory is about twenty bytes a parameter, plus activations. Smaller micro-batches reduce those,
#   and so does activation checkpointing, for a third more time.
# - Mixed precision multiplies in 16 bits and updates in 32. With fp16 it needs loss scaling.
# - Time is FLOPs over sustained speed. Measure the MFU if you can.
#
# ## Exercises
#
# 1. **Pencil.** A model has $D = 2$, $F = 4$, $V = 10$ and one layer on each side. How many FLOPs
#    is a forward pass over three source tokens and two target tokens?
# 2. **Communication time.** For `wmt14-big` and `wmt20` on sixteen H100s, compare the time of a
#    ring all-reduce in fp32, over links of 10 GB a second, with the time to compute an update.
# 3. **A budget.** You have 500 USD. Write a plan for `cost` with one `wmt14-big` model and as many
#    `wmt14-base` models as the rest will buy on A100s.
# 4. **Clip first?** A colleague clips each rank's gradient to a norm of 1 before the all-reduce,
#    and not the sum after it. Do the replicas stay equal? Is the update still independent of the
#    world size?
# 5. **Open.** With a fixed budget of FLOPs, is a larger model or a longer run the better buy? Try
#    three widths on the toy corpus.
#
# Worked answers are in the [solutions](solutions/10_many_gpus_and_the_bill.py).
#
# ## Reading
#
# - Kiyono, Ito, Konno, Morishita and Suzuki (2020), *Tohoku-AIP-NTT at WMT 2020 News Translation
#   Task*. The system whose cost we estimated; chapter 17 builds it.
# - Ott, Edunov, Grangier and Auli (2018), [*Scaling Neural Machine
#   Translation*](https://arxiv.org/abs/1806.00187). Large batches, 16-bit arithmetic and many GPUs,
#   applied to the Transformer.
# - Chen, Xu, Zhang and Guestrin (2016), [*Training Deep Nets with Sublinear Memory
#   Cost*](https://arxiv.org/abs/1604.06174). Activation checkpointing, and where to put the
#   checkpoints.
# - Micikevicius et al. (2018), [*Mixed Precision Training*](https://arxiv.org/abs/1710.03740). The
#   fp32 copy of the parameters, and loss scaling.
# - Rajbhandari et al. (2020), [*ZeRO: Memory Optimizations Toward Training Trillion Parameter
#   Models*](https://arxiv.org/abs/1910.02054). Data parallelism without a whole replica on every
#   rank.
# - Brown et al. (2020), [*Language Models are Few-Shot
#   Learners*](https://arxiv.org/abs/2005.14165). GPT-3, with its count of FLOPs.
# - Hoffmann et al. (2022), [*Training Compute-Optimal Large Language
#   Models*](https://arxiv.org/abs/2203.15556). How to divide a budget between $P$ and $N$.
