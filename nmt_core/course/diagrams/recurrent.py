"""Diagrams of recurrent cells, the encoder-decoder and its attention."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def draw_encoder_decoder() -> Figure:
    """Return a diagram of the fixed-context encoder-decoder under teacher forcing."""
    canvas = Canvas(440)
    canvas.add_group(8, 165, 292, 315, "Encoder")
    canvas.add_group(385, 110, 742, 315, "")
    canvas.add_title(735, 125, "Decoder", "right")
    source_embedding = canvas.add_block(135, 290, "source embedding", Role.EMBEDDING, 234)
    target_embedding = canvas.add_block(530, 290, "target embedding", Role.EMBEDDING, 264)
    head = canvas.add_block(530, 145, "output layer and softmax", Role.OUTPUT, 264)
    loss = canvas.add_block(530, 82, "cross-entropy", Role.LOSS, 264)

    encoder_cells = []
    for index, token in enumerate(canvas.add_tokens(45, 350, "ein Hund läuft </s>")):
        cell = canvas.add_block(token.x, 210, f"h_{index + 1}", Role.LAYER)
        canvas.add_arrow(token, source_embedding)
        canvas.add_arrow(source_embedding, cell, "[B, S, D]" if index == 3 else "")
        encoder_cells.append(cell)
    context = canvas.add_block(339, 210, "context\nvector c", Role.ATTENTION, shape="[B, D]")

    decoder_cells = []
    for index, token in enumerate(canvas.add_tokens(425, 350, "<s> a dog runs", spacing=70)):
        cell = canvas.add_block(token.x, 210, f"s_{index + 1}", Role.LAYER, 46)
        canvas.add_arrow(token, target_embedding)
        canvas.add_arrow(target_embedding, cell, "[B, T, D]" if index == 3 else "")
        canvas.add_arrow(cell, head, "[B, T, D]" if index == 3 else "")
        canvas.add_arrow(head, Box(cell.x, loss.y, 0, loss.height))
        canvas.add_arrow(context, cell, via=[(339, 257), (cell.x - 14, 257)])
        decoder_cells.append(cell)
    canvas.connect_boxes(*encoder_cells, context, *decoder_cells)
    for label in canvas.add_tokens(425, 25, "a dog runs </s>", Role.OUTPUT, 70):
        canvas.add_arrow(label, loss)

    canvas.add_note(670, 145, "[B, T, V]", "left")
    canvas.add_text(380, 25, "labels [B, T]", "right")
    canvas.add_text(135, 380, "source [B, S]")
    canvas.add_text(530, 380, "decoder_input_ids [B, T]")
    canvas.add_footnote(
        "Teacher forcing: the decoder's input is the reference, shifted right by one position.",
        "The vector c is all that the decoder receives from the source.",
    )
    return canvas.figure


def draw_elman_cell() -> Figure:
    """Return a diagram of one step of the Elman RNN."""
    canvas = Canvas(215)
    canvas.add_group(125, 10, 625, 180, "Elman cell")
    total = canvas.add_operator(370, 70, "+")
    canvas.connect_boxes(
        canvas.add_tensor(55, 70, "h_(t-1)", "[B, D]"),
        canvas.add_block(230, 70, "linear U", Role.LINEAR, 100),
        total,
        canvas.add_block(500, 70, "tanh", Role.LAYER, 80),
        canvas.add_tensor(695, 70, "h_t", "[B, D]"),
    )
    projection = canvas.add_block(230, 140, "linear W, b", Role.LINEAR, 100)
    canvas.add_arrow(canvas.add_tensor(55, 140, "x_t", "[B, I]"), projection)
    canvas.add_arrow(projection, total, "[B, D]", via=[(370, 140)])
    canvas.add_footnote("h_t = tanh(W x_t + U h_(t-1) + b), where I is the input size.")
    return canvas.figure


def draw_gru_cell() -> Figure:
    """Return a diagram of one step of torch's GRU, whose reset gate follows the projection."""
    canvas = Canvas(400)
    canvas.add_group(100, 10, 660, 350, "GRU cell")
    retained = canvas.add_operator(380, 55, "×")
    total = canvas.add_operator(615, 55, "+")
    previous = canvas.add_tensor(48, 55, "h_(t-1)", "[B, D]")
    canvas.connect_boxes(previous, retained, total, canvas.add_tensor(710, 55, "h_t", "[B, D]"))

    update = canvas.add_block(380, 120, "update gate z\nσ(W_z x_t + U_z h_(t-1))", Role.ATTENTION)
    scaled_candidate = canvas.add_operator(615, 120, "×")
    canvas.add_arrow(update, retained)
    complement = canvas.add_block(540, 120, "1 − z", Role.FIXED)
    canvas.connect_boxes(update, complement, scaled_candidate, total)

    reset = canvas.add_block(300, 195, "reset gate r\nσ(W_r x_t + U_r h_(t-1))", Role.ATTENTION)
    hidden_projection = canvas.add_block(205, 265, "linear U_n", Role.LINEAR, 95)
    reset_product = canvas.add_operator(300, 265, "×")
    preactivation = canvas.add_operator(380, 265, "+")
    candidate = canvas.add_block(490, 265, "candidate n\ntanh", Role.LAYER)
    canvas.add_arrow(canvas.add_junction(125, 55), hidden_projection, via=[(125, 265)])
    canvas.add_arrow(reset, reset_product)
    canvas.connect_boxes(hidden_projection, reset_product, preactivation, candidate)
    canvas.add_arrow(candidate, scaled_candidate, via=[(615, 265)])

    input_projection = canvas.add_block(205, 320, "linear W_n", Role.LINEAR, 95)
    canvas.add_arrow(canvas.add_tensor(48, 320, "x_t", "[B, I]"), input_projection)
    canvas.add_arrow(input_projection, preactivation, "[B, D]", via=[(380, 320)])
    canvas.add_footnote(
        "h_t = z ⊗ h_(t-1) + (1 − z) ⊗ n, where ⊗ is the element-wise product.",
        "Each gate is [B, D], with values between 0 and 1. Biases are omitted.",
    )
    return canvas.figure


def draw_lstm_cell() -> Figure:
    """Return a diagram of one step of the LSTM."""
    canvas = Canvas(365)
    canvas.add_group(125, 10, 665, 315, "LSTM cell")
    retained = canvas.add_operator(190, 60, "×")
    total = canvas.add_operator(425, 60, "+")
    previous = canvas.add_tensor(60, 60, "cell state\nc_(t-1)", "[B, D]")
    canvas.connect_boxes(previous, retained, total, canvas.add_tensor(712, 60, "c_t", "[B, D]"))

    forget_gate = canvas.add_block(190, 230, "forget gate f\nσ", Role.ATTENTION, 105)
    input_gate = canvas.add_block(307, 230, "input gate i\nσ", Role.ATTENTION, 105)
    candidate = canvas.add_block(425, 230, "candidate g\ntanh", Role.LAYER, 105)
    output_gate = canvas.add_block(545, 230, "output gate o\nσ", Role.ATTENTION, 105)
    inputs = canvas.add_tensor(60, 292, "[h_(t-1); x_t]", "[B, D + I]")
    for block in (forget_gate, input_gate, candidate, output_gate):
        canvas.add_arrow(inputs, block, via=[(block.x, 292)])

    update = canvas.add_operator(425, 160, "×")
    canvas.add_arrow(forget_gate, retained, "[B, D]")
    canvas.add_arrow(input_gate, update, via=[(307, 160)])
    canvas.connect_boxes(candidate, update, total)
    output = canvas.add_operator(620, 160, "×")
    canvas.add_arrow(output_gate, output, via=[(545, 160)])
    canvas.connect_boxes(
        canvas.add_junction(620, 60),
        canvas.add_block(620, 108, "tanh", Role.LAYER),
        output,
        canvas.add_tensor(712, 160, "h_t", "[B, D]"),
    )
    canvas.add_footnote(
        "c_t = f ⊗ c_(t-1) + i ⊗ g and h_t = o ⊗ tanh(c_t), where ⊗ is the element-wise product.",
        "Each of f, i, g and o applies its own linear layer before σ or tanh.",
    )
    return canvas.figure


def _add_attention(canvas: Canvas, score_text: str) -> tuple[Box, Box]:
    """Draw the encoder and attention on `canvas`; return the `score_text` block and the context."""
    encoder = canvas.add_block(170, 372, "bidirectional encoder", Role.LAYER, 234)
    score = canvas.add_block(170, 250, score_text, Role.ATTENTION, 234, "[B, S]")
    softmax = canvas.add_block(170, 190, "softmax over the source", Role.ATTENTION, 234)
    context = canvas.add_block(170, 85, "context c_t = Σ α_j h_j", Role.ATTENTION, 234, "[B, D]")
    states = canvas.add_tokens(80, 318, "h_1 h_2 h_3 h_4", Role.LAYER)
    tokens = canvas.add_tokens(80, 422, "ein Hund läuft </s>")
    weights = canvas.add_tokens(80, 142, "0.1 0.7 0.1 0.1")
    for token, state, weight in zip(tokens, states, weights, strict=True):
        canvas.connect_boxes(token, encoder, state, score)
        canvas.connect_boxes(softmax, weight, context)
    canvas.add_arrow(score, softmax)
    canvas.add_arrow(states[0], context, via=[(25, 318), (25, 85)])
    canvas.add_note(25, 70, "values")
    canvas.add_note(293, 142, "weights α [B, S]", "left")
    canvas.add_note(293, 318, "[B, S, D]", "left")
    return score, context


def draw_bahdanau_attention() -> Figure:
    """Return a diagram of one decoder step that attends first, then updates its hidden state."""
    canvas = Canvas(470)
    score, context = _add_attention(canvas, "score v · tanh(W s + U h_j)")
    previous = canvas.add_tensor(400, 250, "s_(t-1)", "[B, D]")
    cell = canvas.add_block(530, 250, "decoder\nRNN cell", Role.LAYER, 100)
    state = canvas.add_tensor(660, 250, "s_t", "[B, D]")
    readout = canvas.add_block(660, 85, "maxout\n[s_t; y; c_t]", Role.LINEAR, 130)
    embedding = canvas.add_block(530, 350, "target embedding", Role.EMBEDDING)
    canvas.add_arrow(previous, score, "1. query")
    canvas.add_arrow(previous, cell)
    canvas.add_arrow(canvas.add_junction(530, 85), cell, "2. update")
    canvas.add_arrow(context, readout)
    canvas.add_arrow(cell, state)
    canvas.add_arrow(state, readout, "3. predict")
    canvas.add_arrow(canvas.add_token(530, 422, "a"), embedding, "previous token")
    canvas.add_arrow(embedding, cell, "y [B, D]")
    canvas.add_arrow(embedding, readout, via=[(740, 350), (740, 85)])
    canvas.add_arrow(readout, canvas.add_block(660, 22, "softmax [B, V]", Role.OUTPUT, 130))
    canvas.add_footnote("Bahdanau: the query is the previous hidden state, s_(t-1).")
    return canvas.figure


def draw_luong_attention() -> Figure:
    """Return a diagram of one decoder step that updates its hidden state first, then attends."""
    canvas = Canvas(470)
    score, context = _add_attention(canvas, "score: dot, general or concat")
    cell = canvas.add_block(510, 335, "decoder\nRNN cell", Role.LAYER, 100)
    state = canvas.add_tensor(510, 250, "s_t", "[B, D]")
    output = canvas.add_block(510, 85, "attentional state a_t\ntanh(W_c [c_t; s_t])", Role.LINEAR)
    embedding = canvas.add_block(510, 410, "target embedding", Role.EMBEDDING)
    canvas.add_arrow(canvas.add_tensor(395, 335, "s_(t-1)", "[B, D]"), cell)
    canvas.add_arrow(canvas.add_tensor(695, 335, "a_(t-1)", "[B, D]"), cell, "input feeding")
    canvas.add_arrow(canvas.add_token(385, 410, "a"), embedding)
    canvas.add_arrow(embedding, cell, "y [B, D]")
    canvas.add_arrow(cell, state, "1. update")
    canvas.add_arrow(state, score, "2. query")
    canvas.add_arrow(state, output, "3. predict")
    canvas.add_arrow(context, output)
    canvas.add_arrow(output, canvas.add_tensor(695, 85, "to step\nt + 1"), "[B, D]")
    canvas.add_arrow(output, canvas.add_block(510, 22, "softmax [B, V]", Role.OUTPUT, 130))
    canvas.add_footnote("Luong: the query is the updated hidden state, s_t.")
    return canvas.figure
