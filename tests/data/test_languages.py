import subprocess
import sys

import pytest

from nmt_core.data.languages import (
    get_base_language,
    get_word_separator,
    is_same_language,
    parse_column_language,
    parse_file_language,
    parse_language,
    select_language,
    select_language_pair,
)


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("en", "en|EN|eng|English|Englisch|anglais|英語|английский| english "),
        ("en-US", "en_us|EN-US|English (US)|English (United States)|Englisch (USA)"),
        ("en-GB", "en-UK|English (UK)|British English|English (en-GB)"),
        ("de", "deu|ger|Deutsch|German (DE)|ドイツ語"),
        ("ja", "jp|jpn|日本語"),
        ("zh-Hans", "zho_Hans|cmn_Hans|Chinese (Simplified)|Simplified Chinese|简体中文"),
        ("pt-BR", "pt-br|Portuguese (Brazil)|Brazilian Portuguese"),
        ("sv", "Swedish (SV)"),
        ("hsb", "hsb|Upper Sorbian"),
    ],
)
def test_parse_language_accepts_codes_and_names(tag, names):
    for name in names.split("|"):
        assert (parse_language(name), parse_column_language(name)) == (tag, tag), name


@pytest.mark.parametrize(
    "heading", ["text_de", "de_text", "German text", "[DE]", "Source (de)", "translation.de"]
)
def test_parse_column_language_ignores_accompanying_words(heading):
    assert parse_column_language(heading) == "de"


def test_parse_column_language_rejects_ordinary_text():
    cells = "No|It|id|ID|Die|Man|Text|cat|Even|label|src|tgt|source|sentence_id|en_id|en-de|42|"
    for cell in (cells + "|German is hard|English.|Hi Tom|I speak English|Ja").split("|"):
        assert parse_column_language(cell) is None, cell


def test_parse_column_language_accepts_ambiguous_code_if_expected():
    assert parse_column_language("id", expected=["en", "ind"]) == "id"
    assert parse_column_language("De", expected=["de", None]) == "de"
    assert parse_column_language("id", expected=["en", "de"]) is None


@pytest.mark.parametrize(
    ("language", "names"),
    [
        ("de", "train.de-en.de newstest2020-ende-ref.de.sgm train_de.txt de.txt a.de.tok.gz"),
        ("de", "a.DE a.deu a.german Deutsch.txt tst2010.de-en.de.xml corpus.v2_de.txt"),
        ("en", "train.eng train.eng.txt"),
        ("en-US", "corpus.en-US.gz corpus_en_US.txt corpus.en-us"),
        ("zh-Hans", "dev.zho_Hans"),
        ("pt-BR", "a.pt-br"),
        ("ja", "a.jp"),
        ("id", "a.id"),
        ("xx", "a.xx"),
        (None, "a.txt a.src a.tgt a.hyp a.ref a.out a.tok a.bpe a.dev a.md a.lc a.bak a.mono"),
        (None, "a.en-de a.en-de.txt a_de_en.txt de_to_en.txt from_de.txt a.de.hyp a.de.tsv"),
        (None, "- a hyp_mt.txt part_aa test_id.txt reference.txt a.EN-DE.txt"),
    ],
)
def test_parse_file_language_reads_final_language(language, names):
    for name in names.split():
        assert parse_file_language(name) == language, name


@pytest.mark.parametrize(
    ("base", "codes"),
    [
        ("de", "de de-AT deu ger german Deutsch"),
        ("en", "eng english EN_us"),
        ("es", "spa spanish español"),
        ("fr", "fra fre french français"),
        ("ja", "jpn jp japanese 日本語"),
        ("ko", "kor korean"),
        ("zh", "zho chi cmn yue cn chinese 中文 zh-TW zho_Hans"),
        ("th", "tha Thai"),
        *((code, code) for code in ("src", "tgt", "und", "xx", "tl", "iw", "source")),
    ],
)
def test_get_base_language_drops_script_and_region(base, codes):
    assert {get_base_language(code) for code in codes.split()} == {base}


def test_word_separator_is_empty_only_for_japanese_and_chinese():
    assert [get_word_separator(code) for code in ("jpn", "zh-TW", "th", "ko", "")] == [
        "",
        "",
        *"   ",
    ]


@pytest.mark.parametrize(
    ("requested", "available", "expected"),
    [
        ("en", "de en-US", "en-US"),
        ("en", "en-US EN", "EN"),
        ("en", "en-GB en-US", "en-GB"),
        ("en-US", "en-GB en", "en"),
        ("en-US", "en en_us", "en_us"),
        ("en-US", "en-GB", None),
        ("zh-CN", "zh-TW zh-Hant", None),
        ("zh-Hant", "zh-CN zh-TW", "zh-TW"),
        ("zh", "yue zh-TW zh-CN", "zh-CN"),
        ("sr-Latn", "sr-Cyrl", None),
        ("no", "nb-NO", "nb-NO"),
        ("nn", "nb", None),
        ("deu", "en German", "German"),
        ("de", "de-DE-1996", "de-DE-1996"),
        ("xx", "yy XX", "XX"),
        ("xx", "xx-YY", "xx-YY"),
        ("src", "de sc", None),
    ],
)
def test_select_language_never_changes_region_or_script(requested, available, expected):
    assert select_language(requested, available.split()) == expected


def test_select_language_pair_returns_distinct_tags():
    assert select_language_pair("en", "en-GB", ["en-GB", "en-US"]) == ("en-US", "en-GB")
    assert select_language_pair("en", "en-GB", ["en-GB"]) == (None, "en-GB")
    assert select_language_pair("en", "en-GB", ["en"]) == ("en", None)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("de", "Deutsch", True),
        ("en", "en-US", True),
        ("zh-CN", "zh-Hans", True),
        ("any", "de", True),
        ("src", "de", True),
        ("de", "en", False),
        ("en-US", "en-GB", False),
        ("zh-CN", "zh-Hant", False),
        ("xx", "yy", False),
    ],
)
def test_is_same_language_is_symmetric(first, second, expected):
    assert is_same_language(first, second) == is_same_language(second, first) == expected


def test_two_letter_codes_do_not_import_langcodes():
    program = (
        "import sys; from nmt_core.data.languages import *; "
        "assert is_same_language(parse_file_language('a.de'), get_base_language('de-AT')); "
        "assert 'langcodes' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
