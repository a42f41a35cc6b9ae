import tracemalloc

import numpy as np
import pytest

from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset, open_dataset_writer
from nmt_core.data.tokenizer import BOS, EOS, PAD


def build_datasets(seed=0, pair_count=2000):
    """Return source and target datasets in which sentence i repeats the token id 10 + i."""
    rng = np.random.default_rng(seed)
    source = rng.integers(3, 30, pair_count)
    sides = source, source + rng.integers(-2, 3, pair_count)
    return [IndexedDataset.from_lists([[10 + i] * k for i, k in enumerate(side)]) for side in sides]


def test_collate_shifts_targets_and_indexes_labels():
    batch = TranslationBatch.collate(
        np.array([[5, EOS]] * 2), np.array([[7, EOS, PAD], [8, 9, EOS]])
    )
    assert batch.decoder_input_ids.tolist() == [[BOS, 7, EOS], [BOS, 8, 9]]
    assert batch.label_indices.tolist() == [0, 1, 3, 4, 5]
    assert (batch.labels.tolist(), batch.tokens) == ([7, EOS, 8, 9, EOS], 5)


@pytest.mark.parametrize("seed", range(3))
def test_epoch_has_each_pair_once_within_token_budget(seed):
    batches = TranslationBatchIterator(*build_datasets(seed), 200, 200, seed)
    sentence_ids = []
    token_count = padded_count = 0
    while batches.epochs < 1:
        (batch,) = batches.next_update()
        assert max(batch.source.numel(), batch.decoder_input_ids.numel()) <= 200
        assert set(batch.labels.tolist()) == set(batch.source[:, 0].tolist())
        sentence_ids += batch.source[:, 0].tolist()
        token_count += batch.tokens
        padded_count += batch.decoder_input_ids.numel()
    assert sorted(sentence_ids) == list(range(10, 2010))
    assert token_count / padded_count > 0.95


def test_batch_order_depends_on_seed_and_epoch():
    def list_batch_rows(seed, epoch):
        return [
            rows.tolist()
            for *_, rows in TranslationBatchIterator(
                *build_datasets(), 200, 200, seed
            ).iter_epoch_batches(epoch)
        ]

    assert list_batch_rows(1, 0) == list_batch_rows(1, 0)
    assert list_batch_rows(2, 0) != list_batch_rows(1, 0) != list_batch_rows(1, 1)


def test_iterator_resumes_at_any_update():
    def list_sources(update):
        return [batch.source.tolist() for batch in update]

    iterator = TranslationBatchIterator(*build_datasets(pair_count=40), 200, 100, 1)
    while iterator.epochs < 3:
        resumed = TranslationBatchIterator(*build_datasets(pair_count=40), 200, 100, 1)
        resumed.load_state_dict(iterator.state_dict())
        assert list_sources(resumed.next_update()) == list_sources(iterator.next_update())


@pytest.mark.parametrize("seed", range(20))
def test_update_is_independent_of_world_size(seed):
    rng = np.random.default_rng(seed)
    grad_accum_steps, world_size = int(rng.integers(1, 9)), int(rng.integers(2, 17))

    def list_update_rows(rank, world_size):
        update = TranslationBatchIterator(
            *build_datasets(pair_count=500), 500 * grad_accum_steps, 500, seed
        ).next_update(rank, world_size)
        return [row for batch in update for row in batch.source[:, 0].tolist()]

    shards = [list_update_rows(rank, world_size) for rank in range(world_size)]
    assert sorted(row for shard in shards for row in shard) == sorted(list_update_rows(0, 1))
    assert all(shards)


def test_shuffle_buffer_samples_the_whole_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("nmt_core.data.batching.SHUFFLE_BUFFER_SIZE", 2000)
    with open_dataset_writer(tmp_path / "s", 2**16) as writer:
        writer.write_sentences([[10 + i] * (1 + i % 7) for i in range(9999)])
    dataset = IndexedDataset.load(tmp_path / "s", 2**16)
    iterator = TranslationBatchIterator(dataset, dataset, 500, 500, 1)
    sentence_ids = []
    while iterator.epochs < 1:
        state = iterator.state_dict()
        (batch,) = iterator.next_update()
        assert ((batch.source != PAD).sum(1) == 1 + (batch.source[:, 0] - 10) % 7).all()
        sentence_ids += batch.source[:, 0].tolist()
    assert sorted(sentence_ids) == list(range(10, 10_009))
    assert np.ptp(sentence_ids[:1000]) > 5000
    iterator.load_state_dict(state)
    assert iterator.next_update()[0].source.equal(batch.source)


@pytest.mark.parametrize(("vocab_size", "max_megabytes"), [(2**16, 2.2), (2**16 + 1, 4.2)])
def test_indexed_dataset_keeps_ids_on_disk(tmp_path, vocab_size, max_megabytes):
    with open_dataset_writer(tmp_path / "s", vocab_size) as writer:
        for _ in range(5):
            writer.write_sentences([[vocab_size - 1] * 20] * 10_000)
    tracemalloc.start()
    sentences = IndexedDataset.load(tmp_path / "s", vocab_size)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes / 1e6 < 0.6  # bytes of memory for each of the million tokens
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) / 1e6 < max_megabytes
    assert sentences.pad_batch(np.array([49_999])).tolist() == [[vocab_size - 1] * 20]
