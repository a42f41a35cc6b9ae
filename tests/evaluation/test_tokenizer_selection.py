import pytest
import sacrebleu

from nmt_core import score
from nmt_core.evaluation.oracle import compute_bleu, extract_bleu_statistics
from nmt_core.evaluation.sacrebleu_adapter import select_tokenizer
from nmt_core.evaluation.scores import select_by_sentence_bleu

JAPANESE = "私は毎朝駅まで歩いて行きます。"
THAI = "วันนี้อากาศดีมากและฉันมีความสุข"


@pytest.mark.parametrize(
    ("lang", "text", "tokenizer"),
    [
        ("ja", JAPANESE, "ja-mecab"),
        ("zh", "我每天早上走路去车站。", "zh"),
        ("yue", "我每朝行路去車站。", "zh"),
        ("th", THAI, "char"),
        ("tha_Thai", THAI, "char"),
        ("lo", "ມື້ນີ້ອາກາດດີຫຼາຍ", "char"),
        ("km", "ថ្ងៃនេះអាកាសធាតុល្អណាស់", "char"),
        ("my", "ဒီနေ့ရာသီဥတုကောင်းတယ်", "char"),
        ("bo", "དེ་རིང་གནམ་གཤིས་ཡག་པོ་འདུག", "char"),
        ("dz", "ད་རིས་གནམ་གཤིས་ལེགས་ཤོམ་འདུག", "char"),
        ("ii", "ꆈꌠꁱꂷꀋꐥ", "char"),
        ("jv", "ꦲꦏ꧀ꦱꦫꦗꦮ", "char"),
        ("tgt", THAI, "char"),
        ("de", "Das Wetter ist heute gut.", "13a"),
        ("hi", "आज मौसम बहुत अच्छा है", "13a"),
        ("en", "The word for a cat is 猫 in Japan.", "13a"),
    ],
)
@pytest.mark.parametrize("is_language_given", [True, False])
def test_identical_text_scores_100_in_every_script(lang, text, tokenizer, is_language_given):
    lang = lang if is_language_given else None
    result = score([text], [text], lang)
    assert (result.bleu, result.chrf) == pytest.approx((100, 100))
    assert f"|tok:{tokenizer}" in result.bleu_signature
    assert compute_bleu(extract_bleu_statistics([[text]], [text], lang)[0, 0]) == pytest.approx(100)


@pytest.mark.parametrize("lang", ["ja", "jpn", "JA_jp", "zh", "zh-CN", "zho_Hans"])
def test_language_code_variants_select_an_unspaced_tokenizer(lang):
    result = score([JAPANESE], [JAPANESE], lang)
    assert (result.bleu, result.chrf) == pytest.approx((100, 100))


def test_thai_bleu_matches_sacrebleu_with_char_tokenizer():
    hypothesis = THAI.replace("มาก", "")
    expected = sacrebleu.corpus_bleu([hypothesis], [[THAI]], tokenize="char").score
    assert score([hypothesis], [THAI], "th").bleu == pytest.approx(expected)
    assert select_by_sentence_bleu([["แมว", hypothesis]], [THAI], "th") == [hypothesis]


def test_select_tokenizer_examines_all_lines_of_all_reference_sets():
    assert select_tokenizer(None, [["OK"] * 300 + [THAI] * 100]) == "char"
    assert select_tokenizer(None, [[""], [JAPANESE]]) == "ja-mecab"
    assert select_tokenizer(None, [["Windows Updateを実行します"]]) == "ja-mecab"


@pytest.mark.parametrize(("text", "script"), [("駅まで歩く", "Jpan"), (THAI, "Thai")])
def test_language_that_contradicts_the_script_is_rejected(refused, text, script):
    with refused("'en'", script):
        score([text], [text], "en")
    assert score([text], [text], "en", tokenizer="char").bleu == pytest.approx(100)
