"""Diagrams of the adapters of a recurrent decoder: RefNet, CS-NMT and CC-NMT."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def _add_base_decoder(canvas: Canvas, adapter_output: Box) -> Box:
    """Draw on `canvas` a decoder step that adds `adapter_output` to its input.

    Return the box of the adapter's inputs.
    """
    canvas.add_group(490, 8, 742, 370, "Decoder step")
    total = canvas.add_operator(640, 205, "+")
    cell = canvas.add_block(640, 135, "decoder RNN cell", Role.LAYER, 150)
    inputs = canvas.add_block(
        616,
        320,
        "previous embedding y\nprevious hidden state s\nattention context c",
        Role.LAYER,
        220,
        "each [B, D]",
    )
    projection = canvas.add_block(550, 205, "adapter_proj", Role.LINEAR)
    canvas.add_arrow(inputs, total, "[y; c] [B, 2D]")
    canvas.connect_boxes(projection, total, cell)
    head = canvas.add_block(640, 60, "softmax [B, V]", Role.OUTPUT, 150)
    canvas.add_arrow(cell, head, "s_t [B, D]")
    canvas.add_arrow(adapter_output, projection, via=[(470, adapter_output.y), (470, 205)])
    return inputs


def draw_m_refnet() -> Figure:
    """Return a diagram of M-RefNet: attention over anchors fitted to the source sentences."""
    canvas = Canvas(420)
    canvas.add_group(8, 8, 235, 370, "Fit the anchors, then freeze")
    sources = canvas.add_block(110, 65, "training sources", Role.FIXED, 180)
    encoder = canvas.add_block(110, 135, "mean encoder state", Role.LAYER, 180)
    coding = canvas.add_block(110, 220, "local coordinate coding\nu ≈ Σ γ_j v_j", Role.LOSS, 180)
    anchors = canvas.add_block(110, 320, "anchors v", Role.EMBEDDING, 180, "[C, D]")
    canvas.add_arrow(sources, encoder, "[B, S]")
    canvas.add_arrow(encoder, coding, "u [B, D]")
    canvas.add_arrow(coding, anchors, "fit", dashed=True)
    attention = canvas.add_block(
        355, 205, "additive attention\nover the anchors", Role.ATTENTION, 0, "[B, D]"
    )
    inputs = _add_base_decoder(canvas, attention)
    canvas.add_arrow(anchors, attention, via=[(325, 320)])
    canvas.add_note(280, 308, "keys, values")
    canvas.add_arrow(inputs, attention, "query [s; c]", via=[(385, 320)])
    canvas.add_footnote(
        "The C anchors summarize all training sources, and are the same for every sentence.",
        "This is our reading of Fu et al. (2019).",
    )
    return canvas.figure


def draw_b_refnet() -> Figure:
    """Return a diagram of B-RefNet: local regression of the next token's embedding."""
    canvas = Canvas(420)
    query = canvas.add_block(300, 320, "u = tanh(query_proj)", Role.LINEAR, 220)
    coding = canvas.add_block(240, 225, "local coordinate\ncoding", Role.ATTENTION, 140)
    regressors = canvas.add_block(300, 135, "f = Σ γ_j (A_j u + b_j)", Role.LINEAR, 220, "[B, D]")
    anchors = canvas.add_block(70, 225, "anchors v", Role.EMBEDDING, 100, "[C, U]")
    loss = canvas.add_block(300, 45, "squared error", Role.LOSS, 220)
    label = canvas.add_block(80, 45, "embedding of\nthe next token", Role.EMBEDDING)
    inputs = _add_base_decoder(canvas, regressors)
    canvas.add_arrow(inputs, query, "[y; s; c]")
    canvas.add_arrow(query, coding, "u [B, U]")
    canvas.add_arrow(anchors, coding)
    canvas.add_arrow(coding, regressors, "γ [B, C]")
    canvas.add_arrow(query, regressors, "u", via=[(370, 225)])
    canvas.add_arrow(regressors, loss, "in training")
    canvas.add_arrow(label, loss, dashed=True)
    canvas.add_footnote(
        "Each of the C anchors has a linear regressor, and f predicts the next token's embedding.",
        "U is anchor_width. This is our reading of Fu et al. (2019).",
    )
    return canvas.figure


def draw_cs_nmt() -> Figure:
    """Return a diagram of CS-NMT: a hierarchical encoder of the preceding source sentences."""
    canvas = Canvas(420)
    canvas.add_group(8, 130, 315, 370, "Preceding source sentences")
    document_cells = []
    for x, distance in [(80, 2), (235, 1)]:
        sentence = canvas.add_block(x, 340, f"sentence i − {distance}", Role.FIXED, 125)
        encoder = canvas.add_block(x, 272, "sentence_rnn", Role.LAYER, 125)
        cell = canvas.add_block(x, 205, "document_rnn", Role.LAYER, 125)
        canvas.add_arrow(sentence, encoder, "[B, S, D]")
        canvas.add_arrow(encoder, cell, "[B, D]")
        document_cells.append(cell)
    product = canvas.add_operator(415, 205, "×")
    canvas.connect_boxes(*document_cells, product)
    canvas.add_note(358, 175, "document\nstate [B, D]")
    gate = canvas.add_block(415, 320, "gate\nσ(W [y; s; c])", Role.ATTENTION)
    canvas.add_arrow(_add_base_decoder(canvas, product), gate)
    canvas.add_arrow(gate, product, "[B, D]")
    canvas.add_footnote(
        "The document state is computed once for sentence i.",
        "At each decoder step, the gate determines how much of it enters the cell.",
    )
    return canvas.figure


def draw_cc_nmt() -> Figure:
    """Return a diagram of CC-NMT: a continuous cache of recently generated tokens."""
    canvas = Canvas(400)
    cache = canvas.add_group(8, 110, 245, 345, "Cache: each [B, slots, D]")
    canvas.add_note(125, 160, "key:\ncontext")
    canvas.add_note(200, 160, "value:\noutput")
    for index, word in enumerate(["the", "dog", "barks", "loudly"], start=1):
        y = 165 + 38 * index
        canvas.add_text(52, y, word)
        canvas.add_token(125, y, f"c_{index}", Role.ATTENTION, 66)
        canvas.add_token(200, y, f"s_{index}", Role.LAYER, 66)
    context = canvas.add_block(375, 320, "attention context c_t", Role.ATTENTION, 0, "[B, D]")
    lookup = canvas.add_block(375, 220, "softmax(c_t · keys)\n@ values", Role.ATTENTION, 160)
    cell = canvas.add_block(640, 320, "decoder RNN cell", Role.LAYER, 160)
    gate = canvas.add_block(
        520, 110, "(1 − λ) ⊗ s_t + λ ⊗ m\ngate λ = σ(W [s_t; c_t; m])", Role.ATTENTION, 380
    )
    canvas.add_arrow(cache, lookup)
    canvas.add_arrow(context, lookup, "query")
    canvas.add_arrow(context, cell)
    canvas.add_arrow(lookup, gate, "retrieved m [B, D]")
    canvas.add_arrow(cell, gate, "s_t [B, D]")
    canvas.add_arrow(gate, canvas.add_block(520, 28, "softmax [B, V]", Role.OUTPUT, 160), "[B, D]")
    canvas.add_footnote(
        "The cache holds tokens of the preceding translations, and evicts the least recently used.",
        "It changes the prediction, but never the hidden state that passes to the next step.",
    )
    return canvas.figure
