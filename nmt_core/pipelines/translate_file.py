"""Translating a large file in shards, so that ranks can divide it and an interruption resumes."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nmt_core.data.formats import read_segments
from nmt_core.devices import select_device
from nmt_core.distributed import DistributedContext
from nmt_core.errors import UserError
from nmt_core.files import PathLike, acquire_lock
from nmt_core.inference.input_lines import READ_AHEAD_BATCHES
from nmt_core.inference.loading import hash_model
from nmt_core.inference.shards import LOCK_FILE, clear_shards, get_shard_directory, write_in_shards
from nmt_core.inference.translator import Translator
from nmt_core.models.averaging import ModelPaths, resolve_model_paths
from nmt_core.settings.features import Feature
from nmt_core.settings.search import MAX_LINE_CHARACTERS, build_search_settings


def translate_file(
    model: ModelPaths,
    input: PathLike,
    output: PathLike,
    device: str | None = None,
    quiet: bool = False,
    rescore: PathLike | None = None,
    *,
    encoding: str | None = None,
    **options: Any,
) -> Path:
    """Translate each line of a file, and return the path `output`. The same call again resumes.

    Under torchrun, every rank makes this call.

    Args:
        model: A model, export or system; or several models, as an ensemble.
        input: A file in any format. From a file of pairs, the model's source language is read.
        output: The file to write, which must not exist. It is compressed if its suffix is .gz,
            .bz2 or .xz.
        device: A torch device, such as "cpu" or "cuda". By default the best available.
        quiet: Whether to suppress the warnings about divided and truncated sentences.
        rescore: A model whose mean log-probability reorders the search's hypotheses.
        encoding: The encoding of `input`, if it is not UTF-8.
        **options: Search settings, such as `beam=1`.
    """
    if output == "-":
        raise UserError('output must be a file, not "-"; to print, use Translator.translate')
    settings = build_search_settings(options)
    output_path = Path(output)
    distributed = DistributedContext.init_distributed(select_device(device))
    if distributed.world_size > 1 and input == "-":
        raise UserError(
            f"{distributed.world_size} ranks cannot share standard input; give a file as --input"
        )
    model_paths = resolve_model_paths(model)
    translator = Translator.load(model_paths, device, quiet, rescore)
    translator.require_feature(Feature.SHARDED_OUTPUT)
    src_lang = translator.text.src_lang
    lines = read_segments(input, "src", src_lang, encoding=encoding, max_length=MAX_LINE_CHARACTERS)
    chunk_size = READ_AHEAD_BATCHES * settings.batch_size
    first_chunk = list(islice(lines, chunk_size))  # unreadable input fails before any is written

    def lock_output(exit_stack: ExitStack) -> None:
        if os.path.lexists(output_path):
            raise UserError(f"{output_path} exists; remove it, or use another --output")
        lock_path = get_shard_directory(output_path) / LOCK_FILE
        error_message = f"another process is writing {output_path}"
        exit_stack.enter_context(acquire_lock(lock_path, error_message))

    def build_cache_key() -> list[Any]:
        model_digests = [hash_model(path) for path in model_paths]
        rescorer_digest = None if rescore is None else hash_model(rescore)
        return [model_digests, rescorer_digest, asdict(settings)]

    def translate_shard(shard_lines: Sequence[str], first_line: int) -> list[str]:
        nbest_lists = translator.stream(shard_lines, first_line=first_line, **options)
        return [translations[0].text for translations in nbest_lists]

    with ExitStack() as exit_stack:
        distributed.run_on_main_process(lambda: lock_output(exit_stack))
        cache_key = distributed.run_on_main_process(build_cache_key)
        all_lines = chain(first_chunk, lines)
        write_in_shards(all_lines, translate_shard, cache_key, output_path, chunk_size)
    distributed.run_on_main_process(lambda: clear_shards(output_path))
    return output_path
