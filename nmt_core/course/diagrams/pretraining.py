"""Diagrams of pre-trained representations: word2vec, ELMo, GPT, BERT and APT."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def draw_word2vec() -> Figure:
    """Return a diagram of skip-gram beside CBOW, both with negative sampling."""
    canvas = Canvas(400)
    for left, title, inputs, positive, input_text in [
        (8, "Skip-gram: a word predicts each neighbour", "dog", "runs", "v [D]"),
        (382, "CBOW: the neighbours predict the word", "a runs", "dog", "mean v [D]"),
    ]:
        canvas.add_group(left, 8, left + 360, 350, title)
        embedding = canvas.add_block(left + 72, 255, "embed_tokens", Role.EMBEDDING, 0, "[V, D]")
        context = canvas.add_block(
            left + 250, 255, "context_embedding", Role.EMBEDDING, 190, "[V, D]"
        )
        score = canvas.add_block(left + 180, 165, "dot product u · v", Role.ATTENTION, 330)
        first_x = left + 72 - 30 * (len(inputs.split()) - 1)
        for token in canvas.add_tokens(first_x, 320, inputs):
            canvas.add_arrow(token, embedding)
        canvas.add_arrow(embedding, score, input_text)
        for x, word, role, text in [
            (left + 195, positive, Role.OUTPUT, "positive\n−log σ(u · v)"),
            (left + 300, "piano", Role.LOSS, "negative\n−log σ(−u · v)"),
        ]:
            canvas.add_arrow(canvas.add_token(x, 320, word, role), context)
            canvas.add_arrow(context, Box(x, score.y, 0, score.height), "u [D]")
            loss_x = left + (100 if role is Role.OUTPUT else 260)
            canvas.add_arrow(score, canvas.add_block(loss_x, 80, text, role, 130))
    canvas.add_footnote(
        "The sentence is “a dog runs”. Negative samples are drawn in proportion to count^0.75.",
        "The rows of embed_tokens are the word vectors.",
    )
    return canvas.figure


def draw_elmo() -> Figure:
    """Return a diagram of ELMo: two language models, and a learned mix of their layers."""
    canvas = Canvas(380)
    mix = canvas.add_block(665, 92, "LayerMix\nγ Σ softmax(s)_l h_l", Role.ATTENTION)
    canvas.add_arrow(mix, canvas.add_tensor(665, 26, "to the task", "[B, T, 2D]"))
    for left, title, labels, is_forward in [
        (8, "Forward LM", "dog runs </s>", True),
        (258, "Backward LM", "</s> a dog", False),
    ]:
        canvas.add_group(left, 45, left + 235, 330, title)
        embedding = canvas.add_block(left + 117, 255, "shared embedding", Role.EMBEDDING, 215)
        tokens = canvas.add_tokens(left + 42, 305, "a dog runs", spacing=75)
        predictions = canvas.add_tokens(left + 42, 92, labels, Role.OUTPUT, 75)
        layers = [
            [canvas.add_block(token.x, y, "LSTM", Role.LAYER) for token in tokens]
            for y in (200, 145)
        ]
        for token, lower, upper, prediction in zip(tokens, *layers, predictions, strict=True):
            canvas.connect_boxes(token, embedding, lower, upper, prediction)
        for cells in layers:
            canvas.connect_boxes(*(cells if is_forward else cells[::-1]))
    for depth, y in enumerate((255, 200, 145)):
        features = canvas.add_block(563, y, f"h_{depth} [B, T, 2D]", Role.LAYER)
        canvas.add_arrow(Box(493, y), features)
        canvas.add_arrow(features, mix, via=[(705 - 35 * depth, y)])
    canvas.add_footnote(
        "h_l concatenates the two directions' outputs at layer l. The embeddings are layer 0.",
        "After pre-training the language models are frozen, and the task learns s and γ.",
    )
    return canvas.figure


def _add_transformer_lm(canvas: Canvas, inputs: str, labels: dict[int, str], causal: bool) -> None:
    """Draw on `canvas` an LM with `inputs`, `labels` by position, and a `causal` or full mask."""
    embedding = canvas.add_block(245, 235, "embedding + positional encoding", Role.EMBEDDING, 370)
    attention = "causal" if causal else "bidirectional"
    text = f"N Transformer layers\nwith {attention} self-attention"
    layers = canvas.add_block(245, 160, text, Role.LAYER, 370)
    head = canvas.add_block(245, 85, "linear and softmax [B, T, V]", Role.OUTPUT, 370)
    canvas.add_arrow(embedding, layers, "[B, T, D]")
    canvas.add_arrow(layers, head, "[B, T, D]")
    canvas.add_note(55, 290, "input", "right")
    canvas.add_note(55, 28, "labels", "right")
    words = inputs.split()
    for index, word in enumerate(words):
        role = Role.LOSS if word == "<mask>" else None
        token = canvas.add_token(95 + 75 * index, 290, word, role, 69)
        canvas.add_arrow(token, embedding)
        if index in labels:
            canvas.add_arrow(head, canvas.add_token(token.x, 28, labels[index], Role.OUTPUT, 69))
        canvas.add_note(563, 116 + 22 * index, word, "right")
    positions = range(len(words))
    mask = [[key <= query or not causal for key in positions] for query in positions]
    canvas.add_mask(625, 160, mask)
    canvas.add_title(625, 85, "Attention mask")
    canvas.add_note(625, 245, "Rows are queries, columns are keys.\nFilled: the query may attend.")


def draw_gpt() -> Figure:
    """Return a diagram of a causal Transformer language model, with its attention mask."""
    canvas = Canvas(340)
    labels = dict(enumerate(["a", "dog", "runs", "home", "</s>"]))
    _add_transformer_lm(canvas, "<s> a dog runs home", labels, causal=True)
    canvas.add_footnote("GPT: every position predicts the next token from the tokens up to it.")
    return canvas.figure


def draw_bert() -> Figure:
    """Return a diagram of a masked Transformer language model, with its attention mask."""
    canvas = Canvas(355)
    _add_transformer_lm(canvas, "a <mask> runs <mask> </s>", {1: "dog", 3: "home"}, causal=False)
    canvas.add_footnote(
        "BERT: only the selected positions have a loss. Of those, 80% become <mask>,",
        "10% become a random token and 10% are unchanged.",
    )
    return canvas.figure


def draw_apt() -> Figure:
    """Return a diagram of APT: fusion of a source LM, and distillation from a target LM."""
    canvas = Canvas(450)
    canvas.add_group(195, 70, 385, 335, "Each encoder layer")
    source = canvas.add_tensor(190, 380, "source [B, S]")
    source_lm = canvas.add_block(85, 295, "source LM\nL layers, frozen", Role.FIXED, 140)
    adapters = canvas.add_block(85, 205, "adapters\none MLP per layer", Role.LINEAR, 140)
    layer = canvas.add_block(290, 295, "encoder layer", Role.LAYER, 160)
    fusion = canvas.add_block(290, 205, "attention over\nthe L layers", Role.ATTENTION, 120)
    total = canvas.add_operator(290, 135, "+")
    canvas.add_arrow(source, source_lm, via=[(85, 380)])
    canvas.add_arrow(source, layer, via=[(290, 380)])
    canvas.add_arrow(source_lm, adapters, "[L, B, S, D]")
    canvas.add_arrow(adapters, fusion)
    canvas.add_arrow(layer, fusion, "[B, S, D]")
    canvas.add_arrow(fusion, total, "× gate")
    canvas.add_arrow(layer, total, via=[(362, 135)])

    target = canvas.add_tensor(580, 380, "target [B, T]")
    decoder = canvas.add_block(490, 295, "decoder", Role.LAYER, 130)
    target_lm = canvas.add_block(670, 295, "target LM\nfrozen", Role.FIXED, 130)
    canvas.add_arrow(total, decoder, via=[(290, 108), (402, 108), (402, 295)])
    canvas.add_arrow(target, decoder, via=[(490, 380)])
    canvas.add_arrow(target, target_lm, via=[(670, 380)])
    state_loss = canvas.add_block(
        580, 205, "squared error\nof hidden states", Role.LOSS, 0, "[B, T, D]"
    )
    word_loss = canvas.add_block(
        580, 120, "KL divergence\nof predictions", Role.LOSS, 0, "[B, T, V]"
    )
    for loss, offset in [(state_loss, 0), (word_loss, 25)]:
        canvas.add_arrow(decoder, loss, via=[(490 - offset, loss.y)])
        canvas.add_arrow(target_lm, loss, via=[(670 + offset, loss.y)], dashed=True)
    cross_entropy = canvas.add_block(580, 55, "cross-entropy", Role.LOSS, 125)
    canvas.add_arrow(decoder, cross_entropy, via=[(440, 55)])
    canvas.add_title(195, 18, "Dynamic fusion")
    canvas.add_title(580, 18, "Knowledge distillation")
    canvas.add_footnote(
        "The source LM is part of the model. The target LM is used only in training.",
        "This is our reading of Weng et al. (2020).",
    )
    return canvas.figure
