"""Diagrams of decoding: ensembles, reranking, and models that decode in parallel."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def draw_ensemble() -> Figure:
    """Return a diagram of one search step with an ensemble of three models."""
    canvas = Canvas(320)
    tokens = canvas.add_tensor(55, 125, "last tokens", "[B, K]")
    mean = canvas.add_block(500, 125, "mean of the\nprobabilities", Role.OUTPUT)
    distributions = [[0.1, 0.6, 0.2, 0.1], [0.1, 0.3, 0.5, 0.1], [0.2, 0.5, 0.1, 0.2]]
    for index, probabilities in enumerate(distributions):
        y = 45 + 80 * index
        model = canvas.add_block(200, y, f"model {index + 1}", Role.LAYER, 100)
        prediction = canvas.add_bars(375, y, probabilities, Role.OUTPUT)
        canvas.add_arrow(tokens, model, via=[(120, 125), (120, y)])
        canvas.add_arrow(model, prediction, "[B, K, V]")
        if y == mean.y:
            canvas.add_arrow(prediction, mean)
        else:
            canvas.add_arrow(prediction, mean, via=[(mean.x, y)])
    search = canvas.add_block(685, 125, "beam search\nstep", Role.ATTENTION)
    canvas.add_arrow(mean, search, "[B, K, V]")
    canvas.add_arrow(search, tokens, "the K best extensions", via=[(685, 265), (55, 265)])
    canvas.add_footnote(
        "All members extend the same hypotheses, each with its own decoder state.",
        "They must share a vocabulary, but their architectures may differ.",
    )
    return canvas.figure


def draw_reranking() -> Figure:
    """Return a diagram of n-best reranking with a weighted sum of features."""
    canvas = Canvas(360)
    search = canvas.add_block(85, 70, "beam search", Role.LAYER, 140)
    candidates = canvas.add_block(85, 170, "a dog run\na dog runs\nthe dog", Role.FIXED, 140)
    canvas.add_arrow(canvas.add_tensor(85, 18, "source x"), search)
    canvas.add_arrow(search, candidates, "N-best list y")
    features = canvas.add_group(200, 15, 465, 305, "Features [N, F]")
    for index, (text, role) in enumerate(
        [
            ("search score: log p(y | x)", Role.LAYER),
            ("right-to-left model: log p(y | x)", Role.LAYER),
            ("backward model: log p(x | y)", Role.LAYER),
            ("language model: log p(y)", Role.LAYER),
            ("length ratio: |y| / |x|", Role.FIXED),
        ]
    ):
        canvas.add_block(332, 70 + 50 * index, text, role, 240)
    total = canvas.add_block(630, 160, "features @ weights", Role.ATTENTION, 170)
    tuning = canvas.add_block(630, 60, "MERT: maximize BLEU\non a tuning set", Role.LOSS, 170)
    canvas.add_arrow(candidates, features)
    canvas.add_arrow(features, total)
    canvas.add_arrow(tuning, total, "weights [F]", dashed=True)
    best = canvas.add_block(630, 260, "a dog runs", Role.OUTPUT, 170)
    canvas.add_arrow(total, best, "argmax of [N]")
    canvas.add_footnote(
        "Each scorer gives a mean log-probability per token, for a complete translation.",
        "Reranking can select only a translation that is in the N-best list.",
    )
    return canvas.figure


def draw_nat() -> Figure:
    """Return a diagram of the non-autoregressive Transformer, with its length prediction."""
    canvas = Canvas(380)
    encoder = canvas.add_block(125, 150, "encoder", Role.LAYER, 234)
    for token in canvas.add_tokens(35, 230, "ein Hund läuft </s>"):
        canvas.add_arrow(token, encoder)
    decoder = canvas.add_block(575, 150, "decoder\nwith no causal mask", Role.LAYER, 320)
    head = canvas.add_block(575, 78, "argmax at each position of [B, T, V]", Role.OUTPUT, 320)
    canvas.add_arrow(encoder, decoder, "cross-attention [B, S, D]")
    canvas.add_arrow(decoder, head, "[B, T, D]")
    copy = canvas.add_block(575, 295, "uniform copy of the source [B, T]", Role.EMBEDDING, 320)
    for token in canvas.add_tokens(445, 230, "ein Hund läuft läuft </s>", spacing=65):
        canvas.connect_boxes(copy, token, decoder)
    for token in canvas.add_tokens(445, 22, "a dog is running", Role.OUTPUT, 65):
        canvas.add_arrow(head, token)
    canvas.add_token(705, 22, "</s>", Role.FIXED, 59)
    length = canvas.add_block(330, 215, "length_head\np(T − S | x)", Role.OUTPUT)
    canvas.add_arrow(canvas.add_junction(330, 150), length)
    canvas.add_arrow(length, copy, "T = 5", via=[(330, 287)])
    canvas.add_arrow(Box(125, 246), copy, "source [B, S]", via=[(125, 303)])
    canvas.add_footnote(
        "p(y | x) = p(T | x) Π p(y_t | x, T). One decoder pass predicts every token,",
        "so no prediction is conditioned on another. The length T includes </s>.",
    )
    return canvas.figure


def draw_mask_predict() -> Figure:
    """Return a diagram of three iterations of mask-predict on six tokens."""
    canvas = Canvas(425)
    words = ["a", "dog", "dog", "runs", "runs", "home"]
    predictions = [  # in each iteration, position: (token, probability)
        dict(enumerate(zip(words, [0.9, 0.3, 0.4, 0.2, 0.5, 0.8], strict=True))),
        {1: ("small", 0.6), 2: ("dog", 0.9), 3: ("runs", 0.4), 4: ("running", 0.5)},
        {3: ("is", 0.7), 4: ("running", 0.9)},
    ]
    current: dict[int, tuple[str, float]] = {}
    for iteration, predicted in enumerate(predictions):
        top = 8 + 124 * iteration
        canvas.add_group(8, top, 742, top + 114, f"Iteration {iteration + 1}")
        canvas.add_note(17, top + 45, f"{len(predicted)} of 6 masked", "left")
        current |= predicted
        for position, (word, probability) in current.items():
            x = 210 + 95 * position
            if position in predicted:
                canvas.add_arrow(
                    canvas.add_token(x, top + 22, "<mask>", Role.LOSS, 80),
                    canvas.add_token(x, top + 72, word, Role.OUTPUT, 80),
                )
            else:
                canvas.add_token(x, top + 22, word, width=80)
                canvas.add_token(x, top + 72, word, width=80)
            canvas.add_note(x, top + 98, f"p = {probability}")
    canvas.add_footnote(
        "Each iteration is one decoder pass over [B, T]. It masks the least probable tokens",
        "and predicts them again; the others keep their probabilities, which are illustrative.",
    )
    return canvas.figure


def draw_sat() -> Figure:
    """Return a diagram of the semi-autoregressive Transformer with groups of two tokens."""
    canvas = Canvas(290)
    groups = ["<s> <s>", "a dog", "is running", "home </s>"]
    for step in range(3):
        left = 8 + 175 * step
        canvas.add_group(left, 8, left + 155, 235, f"Step {step + 1}")
        decoder = canvas.add_block(left + 78, 130, "decoder", Role.LAYER, 132, "[B, K, D]")
        for token in canvas.add_tokens(left + 43, 205, groups[step], spacing=70):
            canvas.add_arrow(token, decoder)
        for token in canvas.add_tokens(left + 43, 58, groups[step + 1], Role.OUTPUT, 70):
            canvas.add_arrow(decoder, token)
        if step < 2:
            via = [(left + 165, 58), (left + 165, 205)]
            canvas.add_arrow(Box(left + 145, 58), Box(left + 186, 205), via=via, dashed=True)
    canvas.add_title(635, 30, "Attention mask [T, T]")
    canvas.add_mask(635, 120, [[key // 2 <= query // 2 for key in range(6)] for query in range(6)])
    canvas.add_note(635, 212, "A query (row) attends to its\nown and all earlier groups.")
    canvas.add_footnote(
        "Here K = 2 counts tokens per step. The decoder's input is shifted right by K positions.",
        "The K tokens of a step are adjacent, and are predicted independently.",
    )
    return canvas.figure


def draw_recoversat() -> Figure:
    """Return a diagram of RecoverSAT's three parallel segments, one of which is deleted."""
    canvas = Canvas(385)
    output = canvas.add_block(415, 310, "a small dog is running home", Role.OUTPUT, 650)
    segments = ["a small dog </s>", "a small <delete>", "is running home </s>"]
    for step in range(4):
        canvas.add_text(12, 60 + 50 * step, f"step {step + 1}", "left")
    for index, segment in enumerate(segments):
        x = 190 + 225 * index
        group = canvas.add_group(x - 100, 8, x + 100, 240, f"Segment {index + 1}")
        roles = {"</s>": Role.FIXED, "<delete>": Role.LOSS}
        tokens = [
            canvas.add_token(x, 60 + 50 * step, word, roles.get(word, Role.OUTPUT), 90)
            for step, word in enumerate(segment.split())
        ]
        canvas.connect_boxes(*tokens)
        if segment.endswith("</s>"):
            canvas.add_arrow(group, output, "kept")
        else:
            canvas.add_note(x, 265, "deleted: it repeats segment 1")
    canvas.add_footnote(
        "Here K = 3 counts segments. One decoder pass [B, K, D] extends every unfinished segment,",
        "and attends to the earlier steps of all segments.",
    )
    return canvas.figure
