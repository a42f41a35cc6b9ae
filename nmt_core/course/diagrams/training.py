"""Diagrams of training methods: distillation, R-Drop, data parallelism and back-translation."""

from matplotlib.figure import Figure

from nmt_core.course.diagrams.canvas import Canvas, Role


def draw_word_level_distillation() -> Figure:
    """Return a diagram of a student that matches a teacher's next-token distributions."""
    canvas = Canvas(300)
    batch = canvas.add_block(70, 120, "source and\nreference\nprefix", Role.FIXED)
    teacher = canvas.add_block(240, 55, "teacher\nfrozen", Role.FIXED, 120)
    student = canvas.add_block(240, 185, "student", Role.LAYER, 120)
    q = canvas.add_bars(440, 55, [0.05, 0.6, 0.25, 0.07, 0.03], Role.FIXED)
    p = canvas.add_bars(440, 185, [0.2, 0.35, 0.1, 0.2, 0.15], Role.OUTPUT)
    divergence = canvas.add_block(650, 120, "τ² KL(q ‖ p)", Role.LOSS, 150)
    cross_entropy = canvas.add_block(650, 195, "cross-entropy", Role.LOSS, 150)
    for model in (teacher, student):
        canvas.add_arrow(batch, model, via=[(70, model.y)])
    canvas.add_arrow(teacher, q, "q [B, T, V]")
    canvas.add_arrow(student, p, "p [B, T, V]")
    canvas.add_arrow(q, divergence, "no gradient", via=[(650, 55)], dashed=True)
    canvas.add_arrow(p, divergence, via=[(520, 175), (520, 120)])
    canvas.add_arrow(p, cross_entropy)
    canvas.add_arrow(canvas.add_tensor(650, 248, "labels [B, T]"), cross_entropy)
    canvas.add_footnote(
        "The loss is a weighted sum of both terms. In the KL term, logits are divided by τ."
    )
    return canvas.figure


def draw_sequence_level_distillation() -> Figure:
    """Return a diagram of a student that trains on a teacher's translations."""
    canvas = Canvas(265)
    canvas.add_group(8, 8, 742, 110, "1. Translate the training sources, once")
    canvas.add_group(8, 130, 742, 232, "2. Train on those translations")
    translations = canvas.add_block(630, 68, "teacher's translations ŷ", Role.OUTPUT, 190)
    canvas.connect_boxes(
        canvas.add_block(95, 68, "sources x", Role.FIXED, 130),
        canvas.add_block(270, 68, "teacher\nfrozen", Role.FIXED, 120),
        canvas.add_block(435, 68, "beam search", Role.ATTENTION, 120),
        translations,
    )
    student = canvas.add_block(270, 190, "student", Role.LAYER, 120)
    loss = canvas.add_block(630, 190, "cross-entropy", Role.LOSS, 190)
    canvas.add_arrow(canvas.add_block(95, 190, "pairs (x, ŷ)", Role.FIXED, 130), student)
    canvas.add_arrow(student, loss, "p [B, T, V]")
    canvas.add_arrow(translations, loss)
    canvas.add_note(637, 152, "labels [B, T]", "left")
    canvas.add_footnote(
        "Only text passes from teacher to student, so their vocabularies may differ."
    )
    return canvas.figure


def draw_odc() -> Figure:
    """Return a diagram of online distillation from checkpoints (ODC), over six validations."""
    canvas = Canvas(360)
    for y, text in [
        (35, "validation\nBLEU"),
        (115, "student"),
        (205, "teacher"),
        (270, "next loss"),
    ]:
        canvas.add_text(88, y, text, "right")
    best_score, best_index = 0.0, 0
    students = []
    for index, score in enumerate([20.1, 22.4, 21.9, 22.2, 23.0, 22.7], start=1):
        x = 40 + 108 * index
        is_best = score > best_score
        if is_best:
            best_score, best_index = score, index
        student = canvas.add_block(x, 115, f"θ_{index}", Role.LAYER, 70)
        teacher = canvas.add_block(x, 205, f"θ_{best_index}", Role.FIXED, 70)
        text = f"{score}\nnew best" if is_best else f"{score}\nbelow best"
        result = canvas.add_block(x, 35, text, Role.OUTPUT if is_best else Role.FIXED, 92)
        canvas.add_arrow(student, result)
        if is_best:
            canvas.add_arrow(student, teacher, "copy")
            canvas.add_block(x, 270, "CE", Role.LOSS, 70)
        else:
            canvas.add_arrow(teacher, student, "distil", dashed=True)
            canvas.add_block(x, 270, "CE + KL", Role.LOSS)
        students.append(student)
    canvas.connect_boxes(*students)
    canvas.add_footnote(
        "The teacher is a frozen copy of the best checkpoint, used while the student is worse.",
        "ODC-EMA copies the moving average of the parameters θ instead.",
        "CE is the cross-entropy, and KL the divergence from the teacher. Scores are illustrative.",
    )
    return canvas.figure


def draw_r_drop() -> Figure:
    """Return a diagram of R-Drop: two dropout passes, and the divergence between them."""
    canvas = Canvas(290)
    batch = canvas.add_block(60, 125, "one batch", Role.FIXED)
    divergence = canvas.add_block(440, 125, "½ (KL(p_1 ‖ p_2) + KL(p_2 ‖ p_1))", Role.LOSS)
    for index, y, probabilities in [
        (1, 40, [0.1, 0.55, 0.2, 0.1, 0.05]),
        (2, 210, [0.05, 0.4, 0.35, 0.05, 0.15]),
    ]:
        model = canvas.add_block(210, y, f"model with\ndropout mask {index}", Role.LAYER, 140)
        prediction = canvas.add_bars(440, y, probabilities, Role.OUTPUT)
        canvas.add_arrow(batch, model, via=[(60, y)])
        canvas.add_arrow(model, prediction, f"p_{index} [B, T, V]")
        canvas.add_arrow(prediction, divergence)
        canvas.add_arrow(prediction, canvas.add_block(650, y, "cross-entropy", Role.LOSS, 140))
    canvas.add_note(210, 125, "Both passes use\nthe same parameters.")
    canvas.add_footnote(
        "The loss is the mean of the two cross-entropies,",
        "plus consistency_weight times the symmetric KL divergence.",
    )
    return canvas.figure


def draw_data_parallelism() -> Figure:
    """Return a diagram of one synchronous update on three ranks, with its all-reduce."""
    canvas = Canvas(420)
    ranks = range(3)
    for rank in ranks:
        canvas.add_group(15 + 245 * rank, 60, 245 + 245 * rank, 370, f"Rank {rank}")
    batches = canvas.add_block(375, 25, "the batches of one update", Role.FIXED, 720)
    all_reduce = canvas.add_block(375, 255, "all-reduce: g = g_0 + g_1 + g_2", Role.ATTENTION, 690)
    for rank in ranks:
        x = 130 + 245 * rank
        replica = canvas.add_block(x, 120, "model replica θ", Role.LAYER, 160)
        backward = canvas.add_block(x, 187, "loss.backward()", Role.LOSS, 160)
        optimizer = canvas.add_block(x, 330, "optimizer.step()\nupdates θ", Role.LINEAR, 160)
        canvas.add_arrow(batches, replica, "[B, S], [B, T]")
        canvas.add_arrow(replica, backward, "[B, T, V]")
        canvas.add_arrow(backward, all_reduce, f"g_{rank} [P]")
        canvas.add_arrow(all_reduce, optimizer, "g [P]")
    canvas.add_footnote(
        "Here world_size = 3, and P counts parameters. Each rank has different batches.",
        "Every rank applies the same gradient g, so the replicas remain identical.",
    )
    return canvas.figure


def draw_back_translation() -> Figure:
    """Return a diagram of tagged back-translation, for a German-to-English model."""
    canvas = Canvas(360)
    parallel = canvas.add_block(110, 50, "parallel corpus\nGerman, English", Role.FIXED, 170)
    backward = canvas.add_block(365, 160, "backward model\nEnglish → German", Role.LAYER, 170)
    monolingual = canvas.add_block(630, 160, "monolingual English\n“a dog runs”", Role.FIXED)
    synthetic = canvas.add_block(
        460, 275, "synthetic pairs\n“<BT> ein Hund läuft” → “a dog runs”", Role.OUTPUT, 360
    )
    forward = canvas.add_block(110, 275, "forward model\nGerman → English", Role.LAYER, 170)
    canvas.add_arrow(parallel, backward, "1. train, with the sides swapped", via=[(430, 50)])
    canvas.add_arrow(monolingual, backward, "2. translate")
    canvas.add_arrow(backward, synthetic, "synthetic source")
    canvas.add_arrow(monolingual, synthetic, "authentic target")
    canvas.add_arrow(synthetic, forward, "3. train")
    canvas.add_arrow(parallel, forward, "3. train")
    canvas.add_footnote(
        "The backward model's errors are all on the source side: every label is authentic text.",
        "The tag <BT> marks a source as synthetic.",
    )
    return canvas.figure
