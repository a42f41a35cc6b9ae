"""Diagrams of the Transformer: multi-head attention, the layers and the KV cache."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Box, Canvas, Role


def draw_multi_head_attention() -> Figure:
    """Return a diagram of the split into heads, attention in each head, and the concatenation."""
    canvas = Canvas(590)
    canvas.add_group(8, 150, 742, 345, "In each head")
    queries_input = canvas.add_tensor(150, 540, "x", "[B, T, D]")
    memory_input = canvas.add_tensor(490, 540, "x, or the encoder's output", "[B, S, D]")
    query_projection = canvas.add_block(150, 482, "q_proj", Role.LINEAR, 190)
    memory_projection = canvas.add_block(490, 482, "kv_proj", Role.LINEAR, 420)
    canvas.add_arrow(queries_input, query_projection)
    canvas.add_arrow(memory_input, memory_projection)

    scores = canvas.add_block(262, 305, "scores Q Kᵀ / √(D/H)", Role.ATTENTION, 300)
    weights = canvas.add_block(262, 245, "mask, then softmax over S", Role.ATTENTION, 300)
    context = canvas.add_block(395, 185, "weights @ V", Role.ATTENTION, 480)
    for x, name, length, projection, consumer in [
        (150, "queries Q", "T", query_projection, scores),
        (375, "keys K", "S", memory_projection, scores),
        (600, "values V", "S", memory_projection, context),
    ]:
        heads = _add_heads(canvas, x, 415)
        canvas.add_arrow(projection, heads, f"split [B, {length}, D]")
        canvas.add_arrow(heads, Box(x, consumer.y, 0, consumer.height))
        canvas.add_note(x + 7, 375, f"{name}\n[B, H, {length}, D/H]", "left")
    canvas.add_arrow(scores, weights, "[B, H, T, S]")
    canvas.add_arrow(weights, context, "[B, H, T, S]")

    heads = _add_heads(canvas, 375, 105)
    output = canvas.add_block(375, 35, "out_proj", Role.LINEAR, 190)
    canvas.add_arrow(context, heads)
    canvas.add_note(382, 134, "[B, H, T, D/H]", "left")
    canvas.add_arrow(heads, output, "concatenate [B, T, D]")
    canvas.add_arrow(output, canvas.add_tensor(570, 35, "output", "[B, T, D]"))
    canvas.add_footnote(
        "Here H = 3, and K and V are tensors. The split is a reshape: each head gets D/H columns."
    )
    return canvas.figure


def _add_heads(canvas: Canvas, x: float, y: float) -> Box:
    """Draw on `canvas` a vector at (`x`, `y`) that is split into three heads; return its box."""
    for index in range(3):
        canvas.add_token(x + 60 * (index - 1), y, f"head {index + 1}", Role.ATTENTION, 60)
    return Box(x, y, 180, 24)


def draw_transformer() -> Figure:
    """Return a diagram of the whole encoder-decoder Transformer."""
    canvas = Canvas(650)
    canvas.add_group(20, 245, 330, 480, "Encoder layer × N")
    canvas.add_group(420, 145, 730, 480, "")
    canvas.add_title(429, 159, "Decoder layer × N", "left")

    def add_stack(x: float, name: str, length: str, sublayers: list[tuple[str, Role]]) -> list[Box]:
        positions = canvas.add_operator(x, 508, "+")
        canvas.connect_boxes(
            canvas.add_tensor(x, 605, f"{name} [B, {length}]"),
            canvas.add_block(x, 555, "embedding × √D", Role.EMBEDDING, 190),
            positions,
        )
        encoding = canvas.add_block(x - 105, 508, "positional encoding", Role.EMBEDDING)
        canvas.add_arrow(encoding, positions)
        canvas.add_note(x + 18, 508, f"[B, {length}, D]", "left")
        boxes = [positions]
        for index, (text, role) in enumerate(sublayers):
            y = 437 - 100 * index
            block = canvas.add_block(x, y, text, role, 190)
            total = canvas.add_operator(x, y - 43, "+")
            canvas.connect_boxes(boxes[-1], block, total)
            junction = canvas.add_junction(x, y + 32)
            canvas.add_arrow(junction, total, via=[(x + 115, y + 32), (x + 115, y - 43)])
            boxes += [block, total]
        return boxes

    feed_forward = "feed-forward", Role.LINEAR
    encoder = add_stack(190, "source", "S", [("self-attention", Role.ATTENTION), feed_forward])
    attentions = [("masked self-attention", Role.ATTENTION), ("cross-attention", Role.ATTENTION)]
    decoder = add_stack(590, "decoder_input_ids", "T", [*attentions, feed_forward])
    encoder_output = canvas.add_tensor(190, 195, "encoder output", "[B, S, D]")
    canvas.add_arrow(encoder[-1], encoder_output)
    canvas.add_arrow(encoder_output, decoder[3], via=[(375, 195), (375, 337)])
    canvas.add_note(315, 183, "keys and values")
    head = canvas.add_block(590, 90, "linear and softmax", Role.OUTPUT, 190)
    canvas.add_arrow(decoder[-1], head)
    canvas.add_note(597, 125, "[B, T, D]", "left")
    canvas.add_arrow(head, canvas.add_tensor(590, 28, "next-token probabilities", "[B, T, V]"))
    canvas.add_note(
        190,
        80,
        "⊕ after a sublayer is its residual connection.\n"
        "Each sublayer also has a LayerNorm:\n"
        "before it (pre-LN) or after ⊕ (post-LN).",
    )
    canvas.add_footnote("Every decoder layer attends to the output of the last encoder layer.")
    return canvas.figure


def draw_transformer_block() -> Figure:
    """Return a diagram of an encoder layer with post-LN, beside one with pre-LN."""
    canvas = Canvas(550)
    for x, title, formula, norm_first in [
        (190, "Post-LN", "LN(x + dropout(f(x)))", False),
        (565, "Pre-LN", "x + dropout(f(LN(x)))", True),
    ]:
        canvas.add_group(x - 178, 52, x + 172, 450, title)
        previous = canvas.add_tensor(x, 478, "x [B, S, D]")
        for bottom, text, role in [
            (432, "self-attention", Role.ATTENTION),
            (244, "feed-forward", Role.LINEAR),
        ]:
            if norm_first:  # the residual path is the straight line, and the sublayer branches off
                norm = canvas.add_block(x + 90, bottom - 38, "LayerNorm", Role.FIXED, 120)
                sublayer = canvas.add_block(x + 90, bottom - 90, text, role, 120)
                total = canvas.add_operator(x, bottom - 135, "+")
                canvas.add_arrow(canvas.add_junction(x, bottom), norm, via=[(x + 90, bottom)])
                canvas.add_arrow(norm, sublayer)
                output = total
            else:
                sublayer = canvas.add_block(x + 90, bottom - 45, text, role, 120)
                total = canvas.add_operator(x, bottom - 95, "+")
                output = canvas.add_block(x, bottom - 145, "LayerNorm", Role.FIXED, 120)
                canvas.add_arrow(canvas.add_junction(x, bottom), sublayer, via=[(x + 90, bottom)])
                canvas.add_arrow(total, output)
            canvas.add_arrow(sublayer, total, "dropout", via=[(x + 90, total.y)])
            canvas.add_arrow(previous, total)
            canvas.add_note(x - 8, bottom - 45, "residual path", "right")
            previous = output
        canvas.add_arrow(previous, canvas.add_tensor(x, 22, "output [B, S, D]"))
        canvas.add_title(x, 505, formula)
    canvas.add_footnote(
        "Pre-LN never normalizes the residual path, so one more LayerNorm follows the last layer."
    )
    return canvas.figure


def draw_kv_cache() -> Figure:
    """Return a diagram of one decoding step of self-attention with a key-value cache."""
    canvas = Canvas(400)
    canvas.add_group(10, 130, 440, 265, "kv_cache [B·K, H, t, D/H]")
    canvas.add_tokens(110, 335, "<s> a dog", Role.FIXED, 70)
    canvas.add_note(180, 305, "earlier tokens are not computed again")
    for y, name in [(180, "keys"), (230, "values")]:
        canvas.add_text(68, y, name, "right")
        canvas.add_tokens(110, y, " ".join(f"{name[0]}_{t}" for t in (1, 2, 3)), Role.FIXED, 70)
    new_key = canvas.add_token(320, 180, "k_4", Role.LINEAR, 64)
    new_value = canvas.add_token(320, 230, "v_4", Role.LINEAR, 64)
    projection = canvas.add_block(520, 205, "kv_proj", Role.LINEAR, 90)
    query = canvas.add_block(640, 205, "q_proj", Role.LINEAR, 90)
    hidden = canvas.add_block(580, 275, "hidden state [B·K, 1, D]", Role.LAYER, 210)
    canvas.add_arrow(canvas.add_token(580, 335, "runs"), hidden, "newest token, t = 4")
    canvas.add_arrow(hidden, projection)
    canvas.add_arrow(hidden, query)
    for entry in (new_key, new_value):
        canvas.add_arrow(projection, entry, "append", via=[(455, 205), (455, entry.y)])

    attention = canvas.add_block(
        430, 72, "self-attention, with weights [B·K, H, 1, t]", Role.ATTENTION, 480
    )
    canvas.add_arrow(Box(240, 130), attention, "all t keys and values")
    canvas.add_arrow(query, attention, "q_4\n[B·K, H, 1, D/H]")
    canvas.add_arrow(attention, canvas.add_tensor(430, 18, "output [B·K, 1, D]"))
    canvas.add_footnote(
        "Each decoder layer has its own cache, with one row for each of the B·K hypotheses.",
        "Cross-attention's keys and values, encoder_kv [B, H, S, D/H], are computed only once.",
    )
    return canvas.figure
