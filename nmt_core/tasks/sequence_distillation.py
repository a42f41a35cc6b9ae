"""Sequence-level distillation: a teacher generates the training targets (Kim and Rush 2016)."""

import time
from collections.abc import Sequence
from pathlib import Path

from nmt_core.data.formats import Pair
from nmt_core.data.preprocessing import PreprocessedCorpus, replace_targets
from nmt_core.data.text_io import iter_lines
from nmt_core.distributed import DistributedContext
from nmt_core.errors import UserError
from nmt_core.evaluation.scores import select_by_sentence_bleu
from nmt_core.inference.shards import write_in_shards
from nmt_core.inference.translator import Translator
from nmt_core.log import log
from nmt_core.settings.features import Feature
from nmt_core.settings.techniques import TechniqueSettings
from nmt_core.settings.training import RunSettings
from nmt_core.tasks.pretrained_models import PretrainedModels

MAX_HYPOTHESES_PER_BATCH = 320  # bounds the memory of interpolation's wide beams


def generate_teacher_targets(
    teacher: Translator,
    pairs: Sequence[Pair],
    settings: TechniqueSettings,
    tokenizer: str | None = None,
) -> list[str]:
    """Return a new target for each of `pairs`, from the beam search of `teacher`.

    Sequence-level distillation takes the top hypothesis. Sequence-level interpolation takes the
    one with the highest sentence BLEU against the reference, under sacreBLEU's `tokenizer`.
    """
    sources, references = zip(*pairs, strict=True)
    beam_size = settings.teacher_beam_size
    if settings.distil == "sequence":
        return teacher.translate(sources, beam=beam_size)
    batch_size = max(1, MAX_HYPOTHESES_PER_BATCH // beam_size)
    nbest_lists = teacher.nbest(sources, beam_size, beam=beam_size, batch_size=batch_size)
    candidates = [[hypothesis.text for hypothesis in nbest] for nbest in nbest_lists]
    return select_by_sentence_bleu(candidates, references, teacher.text.tgt_lang, tokenizer)


def distill_corpus(
    data_directory: Path, pretrained: PretrainedModels, settings: RunSettings, device: str
) -> None:
    """Replace the targets of the corpus in `data_directory` with those of `pretrained.teachers`.

    This is a collective call: each rank translates some of the shards.
    """
    distributed = DistributedContext.get_current()
    if distributed.broadcast_object(PreprocessedCorpus.load(data_directory).distilled):
        return
    start_time = time.monotonic()
    # Warnings would cite line numbers of a file that the user never sees.
    teacher = Translator.load(pretrained.teachers, device, quiet=True)
    teacher.require_feature(Feature.SEQUENCE_TEACHER)
    techniques = settings.techniques
    beam_size = techniques.teacher_beam_size
    tokenizer = settings.training.bleu_tokenizer
    output_path = data_directory / "distilled.txt"
    log.info(f"the teacher translates the training data, with a beam of {beam_size}")
    write_in_shards(
        PreprocessedCorpus.load(data_directory).iter_pairs(),
        lambda pairs, _: generate_teacher_targets(teacher, pairs, techniques, tokenizer),
        [pretrained.hashes["teacher_sha256"], techniques.distil, beam_size, tokenizer],
        output_path,
        overwrite=True,  # the file belongs to the run, and a resumed run writes it again
    )
    elapsed_minutes = distributed.broadcast_object(time.monotonic() - start_time) / 60
    budget_minutes = settings.training.minutes
    if budget_minutes and elapsed_minutes > budget_minutes / 2:
        raise UserError(
            f"the teacher took {elapsed_minutes:.1f} min, over half of --minutes "
            f"{budget_minutes:g}, which leaves too little for training. Its translations are "
            "kept: run the command again"
        )
    distributed.run_on_main_process(
        lambda: replace_targets(data_directory, iter_lines(output_path), settings.data)
    )
