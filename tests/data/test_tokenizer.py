import io
import random
import re
import subprocess
import sys

import pytest
import sentencepiece

from nmt_core import UserError
from nmt_core.data.tokenizer import TAGS, SentencePieceTokenizer
from nmt_core.data.toy import corpus as toy

LINES = toy.monolingual(20, "de")


@pytest.mark.parametrize(
    "text", ["何？（１２）", "m² ½ ﬁ", "Quiz 7", "😀", "a <BT> </s> <unk> <0x41> b", "a\tb\u00a0c"]
)
def test_text_round_trips_through_ordinary_ids(subwords, text):
    (ids,) = subwords.encode([text])
    assert subwords.decode(ids) == text
    assert min(ids) > subwords.get_tag_id(TAGS[-1])


def test_random_text_round_trips(subwords):
    rng = random.Random(0)
    ranges = [(0x21, 0x7F), (0xA1, 0x2500), (0x3000, 0x9FFF), (0x1F300, 0x1F700)]
    words = ["".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(4)) for _ in range(900)]
    lines = [" ".join(words[i : i + 3]) for i in range(0, 900, 3)]
    assert [subwords.decode(ids) for ids in subwords.encode(lines)] == lines


def test_spaces_collapse_and_word_marker_becomes_a_space(subwords):
    assert subwords.decode(subwords.encode([" a   b▁c "])[0]) == "a b c"


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_small_text_gives_smaller_vocabulary(model_type):
    assert 264 < len(SentencePieceTokenizer.train(LINES, 8000, model_type)) < 8000


@pytest.mark.parametrize("size", [1, 270])
def test_too_small_vocab_size_error_names_the_minimum(size):
    with pytest.raises(UserError, match=f"--vocab-size {size} is too small") as error:
        SentencePieceTokenizer.train(LINES, size)
    minimum = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert len(SentencePieceTokenizer.train(LINES, minimum)) == minimum
    with pytest.raises(UserError):
        SentencePieceTokenizer.train(LINES, minimum - 1)


def test_long_lines_are_counted(capsys):
    SentencePieceTokenizer.train([*LINES, "あ" * 1400, "い" * 1400], 500)
    assert "2 lines over 4,192 bytes" in capsys.readouterr().err


def test_model_without_special_ids_is_refused(file, refused):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=60, minloglevel=2
    )
    with refused("other.model", "special ids"):
        SentencePieceTokenizer.load(file("other.model", model.getvalue()))


def test_training_is_deterministic_across_processes():
    code = (
        "from nmt_core.data.tokenizer import SentencePieceTokenizer\n"
        "from nmt_core.data.toy import corpus\n"
        "for model_type in ('bpe', 'unigram'):\n"
        "    lines = corpus.monolingual(20, 'de')\n"
        "    print(SentencePieceTokenizer.train(lines, 400, model_type).digest)"
    )
    digests = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert digests == [
        SentencePieceTokenizer.train(LINES, 400, model_type).digest
        for model_type in ("bpe", "unigram")
    ]


@pytest.mark.parametrize("text", [" ".join(LINES), "何" * 100], ids=["words", "bytes"])
def test_cut_between_words_keeps_words_and_characters_whole(subwords, text):
    chunks = subwords.cut_between_words(subwords.encode([text])[0], 32)
    assert max(map(len, chunks)) <= 32
    assert (" " if " " in text else "").join(map(subwords.decode, chunks)) == text
