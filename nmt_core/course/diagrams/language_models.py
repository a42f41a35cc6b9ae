"""Diagrams of word-level language models: AWD-LSTM, Transformer-XL, MoS and DOC."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def draw_awd_lstm() -> Figure:
    """Return a diagram of the positions of AWD-LSTM's dropouts, with the shape of each mask."""
    canvas = Canvas(520)
    rows = [  # from the input upwards: the block, its role and its annotation
        ("embedding", Role.EMBEDDING, ""),
        ("word_dropout", Role.LOSS, "Embedding dropout: mask [V, 1]\ndrops a word from the batch"),
        (
            "input_dropout",
            Role.LOSS,
            "Variational dropout: mask [B, 1, D]\nis shared by all T steps",
        ),
        ("LSTM layer", Role.LAYER, ""),
        ("dropout", Role.LOSS, "Variational dropout between layers"),
        ("LSTM layer", Role.LAYER, ""),
        ("output_dropout", Role.LOSS, "Variational dropout on the last layer"),
        ("tied softmax", Role.OUTPUT, ""),
    ]
    previous = canvas.add_tensor(360, 475, "words [B, T]")
    for index, (text, role, annotation) in enumerate(rows):
        block = canvas.add_block(360, 428 - 52 * index, text, role, 170)
        canvas.add_arrow(previous, block)
        if annotation:
            canvas.add_note(460, block.y, annotation, "left")
        if role is Role.LAYER:
            drop_connect = canvas.add_block(110, block.y, "weight_dropout", Role.LOSS, 170)
            canvas.add_arrow(drop_connect, block, "weight_hh")
            canvas.add_note(
                110, block.y + 34, "DropConnect: mask [4D, D]\non the recurrent weights"
            )
        previous = block
    canvas.add_arrow(previous, canvas.add_tensor(360, 17, "probabilities [B, T, V]"))
    canvas.add_footnote("Each mask is sampled once per BPTT window, and only in training.")
    return canvas.figure


def draw_transformer_xl() -> Figure:
    """Return a diagram of Transformer-XL's attention to the memory of the previous window."""
    canvas = Canvas(400)
    canvas.add_group(90, 10, 395, 335, "Memory [B, M, D]: no gradient")
    canvas.add_group(415, 10, 740, 335, "Current window [B, T, D]")
    canvas.add_note(82, 65, "layer 2", "right")
    outputs = canvas.add_tokens(480, 65, "o_4 o_5 o_6", Role.LAYER, 100)
    for y, name, symbol, role in [
        (170, "layer 1", "h", Role.LAYER),
        (275, "embedding", "x", Role.EMBEDDING),
    ]:
        canvas.add_note(82, y, name, "right")
        memory = canvas.add_tokens(143, y, f"{symbol}_1 {symbol}_2 {symbol}_3", Role.FIXED, 100)
        window = canvas.add_tokens(480, y, f"{symbol}_4 {symbol}_5 {symbol}_6", role, 100)
        attention = canvas.add_block(412, y - 52, "causal self-attention", Role.ATTENTION, 630)
        for state in memory:
            canvas.add_arrow(state, attention, dashed=True)
        for state, output in zip(window, outputs, strict=True):
            canvas.connect_boxes(state, attention, output)
        outputs = window
    for state, word in zip(
        memory + window, ["the", "dog", "that", "we", "saw", "runs"], strict=True
    ):
        canvas.add_text(state.x, 312, word)
    canvas.add_footnote(
        "Queries come from the window; keys and values from [memory; window], [B, M + T, D].",
        "A layer's last M inputs, detached, are its memory for the next window.",
        "The feed-forward sublayers are omitted.",
    )
    return canvas.figure


def _add_mixture(canvas: Canvas, inputs: list[Box], last_layer: Box) -> None:
    """Draw on `canvas` one component for each of `inputs`, with weights from `last_layer`."""
    mixture = canvas.add_block(375, 35, "p = Σ π_k p_k", Role.OUTPUT, 690, "[B, T, V]")
    prior = canvas.add_block(105, 165, "mixture weights π\nsoftmax(W_π h)", Role.ATTENTION, 150)
    canvas.add_arrow(last_layer, prior)
    canvas.add_arrow(prior, mixture, "[B, T, K]")
    for k, layer in enumerate(inputs, start=1):
        x = 125 + 170 * k
        hidden = "h" if layer is last_layer else "h′"
        latent = canvas.add_block(x, 200, f"c_{k} = tanh(W_{k} {hidden})", Role.LINEAR, 150)
        softmax = canvas.add_block(x, 125, f"softmax(W c_{k} + b)", Role.OUTPUT, 150)
        canvas.add_arrow(layer, latent)
        canvas.add_arrow(latent, softmax, "[B, T, D]")
        canvas.add_arrow(softmax, mixture, f"p_{k} [B, T, V]")


def draw_mixture_of_softmaxes() -> Figure:
    """Return a diagram of a mixture of softmaxes (MoS) with three components."""
    canvas = Canvas(335)
    last_layer = canvas.add_block(375, 268, "last layer's output h [B, T, D]", Role.LAYER, 690)
    _add_mixture(canvas, [last_layer] * 3, last_layer)
    canvas.add_footnote(
        "Here K = 3 counts components. They share the output embedding W [V, D].",
        "It averages probabilities: an average of logits would be a single softmax again.",
    )
    return canvas.figure


def draw_direct_output_connection() -> Figure:
    """Return a diagram of DOC: a mixture with a component from the penultimate layer."""
    canvas = Canvas(400)
    last_layer = canvas.add_block(285, 268, "last layer's output h [B, T, D]", Role.LAYER, 510)
    lower_layer = canvas.add_block(375, 330, "penultimate layer's output h′", Role.LAYER, 690)
    canvas.add_arrow(lower_layer, last_layer)
    _add_mixture(canvas, [last_layer, last_layer, lower_layer], last_layer)
    canvas.add_note(642, 268, "direct output\nconnection", "left")
    canvas.add_footnote(
        "Here components = 2 and lower_components = 1, so the mixture has K = 3.",
        "The direct connection also gives the lower layer a shorter path for its gradient.",
    )
    return canvas.figure
