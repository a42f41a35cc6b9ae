"""TSV, CSV, xlsx, JSON, Parquet and zip files, through the public reader."""

import csv
import io
import json
import random
import subprocess
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from nmt_core.data.formats import (
    archive,
    detect_language_pair,
    read_evaluation,
    read_pairs,
    read_segments,
    table,
)
from nmt_core.data.formats.sources import is_table

PAIRS = [("Die Tür ist grün.", "The door is green."), ("Ich bin müde.", "I am tired.")]
GERMAN, ENGLISH = (list(side) for side in zip(*PAIRS, strict=True))


def list_pairs(*paths, src_lang="de", tgt_lang="en", **options):
    return list(read_pairs(paths, src_lang, tgt_lang, **options))


def format_rows(template, header=""):
    rows = [template.format(de=de, en=en, n=n) for n, (de, en) in enumerate(PAIRS, start=1)]
    return header + "\n".join(rows) + "\n"


def build_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def build_workbook(**sheets):
    workbook, buffer = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def build_parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer, row_group_size=50)
    return buffer.getvalue()


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return buffer.getvalue()


def build_workbook_from_xml(rows):
    with zipfile.ZipFile(io.BytesIO(build_workbook(a=[]))) as file:
        members = {name: file.read(name) for name in file.namelist()}
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    members["xl/worksheets/sheet1.xml"] = (
        f'<worksheet xmlns="{namespace}"><dimension ref="A1"/>'
        f"<sheetData>{rows}</sheetData></worksheet>"
    )
    return build_zip(members)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(table.log, "warning", messages.append)
    return messages


ATTRIBUTION = "CC-BY 2.0 (France) Attribution: tatoeba.org #{n} (CM)"
FILES = {
    "plain.tsv": format_rows("{de}\t{en}"),
    "excel-unicode.txt": format_rows("{de}\t{en}\r").encode("utf-16"),
    "header-englisch.tsv": format_rows("{en}\t{de}", "Englisch\tDeutsch\n"),
    "header-brackets.tsv": format_rows("{en}\t{de}", "English (US)\tGerman (DE)\n"),
    "header-japanese.tsv": format_rows("{en}\t{de}", "英語\tドイツ語\n"),
    "header-one-language.tsv": format_rows("{en}\t{de}", "English\tTranslation\n"),
    "header-title-case.tsv": format_rows("{en}\t{de}", "En\tDe\n"),
    "header-words.tsv": format_rows("{en}\t{de}", "English words/sentences\tGerman words\n"),
    "header-roles.tsv": format_rows("{en}\t{de}", "target\tsource\n"),
    "header-repeated.tsv": format_rows("en\tde\n{en}\t{de}"),
    "src.txt": format_rows("{de}\t{en}"),
    "corpus.en-de.tsv": format_rows("{en}\t{de}"),
    "id.tsv": format_rows("doc_{n}\t{de}\t{en}\t0.{n}"),
    "id-header.tsv": format_rows("{n}\t{de}\t{en}", "id\tleft\tright\n"),
    "languages.tsv": format_rows("en\tde\t{en}\t{de}", "src_lang\ttgt_lang\tsrc\ttgt\n"),
    "provenance.tsv": format_rows("a book\t{de}\t{en}", "source\tde\ten\n"),
    "deu.txt": format_rows("{en}\t{de}\t" + ATTRIBUTION),
    "comma.csv": format_rows('{n},"{en}",{de}', "id,text_en,text_de\n"),
    "pandas.csv": format_rows("{n},{en},{de}", ",en,de\n"),
    "semicolon.csv": format_rows("{en};{de};\r", "My corpus, v2;;\r\n;;\r\nEN;DE;\r\n"),
    "declared.csv": format_rows("{de};{en}", "sep=;\n"),
    "tabs.csv": format_rows("{de}\t{en}"),
    "comma.txt": format_rows("{en},{de}", "en,de\n"),
    "nested.jsonl": format_rows('{{"id": {n}, "translation": {{"en": "{en}", "de": "{de}"}}}}'),
    "flat.json": format_rows('{{"target": "{en}", "source": "{de}"}}'),
    "lists.jsonl": format_rows('["{de}", "{en}"]'),
    "array.json": json.dumps([{"en": en, "de": de} for de, en in PAIRS], indent=2),
    "wrapped.json": json.dumps({"data": [{"en": en, "de": de} for de, en in PAIRS]}),
    "columns.json": json.dumps({"en": ENGLISH, "de": GERMAN}),
    "nested.parquet": build_parquet([{"translation": {"en": en, "de": de}} for de, en in PAIRS]),
    "flat.parquet": build_parquet([{"id": 1, "en": en, "de": de} for de, en in PAIRS]),
    "plain.xlsx": build_workbook(a=PAIRS),
    "title.xlsx": build_workbook(
        notes=[["Read", "this"]],
        data=[["Corpus"], [], [None, "No.", "English", "German"]]
        + [[None, 1, en, de] for de, en in PAIRS],
    ),
    "opus.zip": build_zip(
        {
            "README": "A corpus",
            "LICENSE": "CC0",
            "Books.de-en.en": "\n".join(ENGLISH),
            "Books.de-en.de": "\n".join(GERMAN),
            "Books.de-en.ids": "1\t1\n2\t2\n",
            "Books.de-en.xml": "<cesAlign/>",
            "__MACOSX/._Books.de-en.de": "\0\0\0",
        }
    ),
    "deu-eng.zip": build_zip({"_about.txt": "About", "deu.txt": format_rows("{en}\t{de}")}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_pairs_and_sides(file, name):
    path = file(name, FILES[name])
    assert list_pairs(path) == PAIRS
    assert list_pairs(path, path) == PAIRS * 2
    assert list(read_segments(path, "src", "de")) == GERMAN
    assert list(read_segments(path, "ref", "en")) == ENGLISH


def test_sides_default_to_the_first_and_last_column(file):
    path = file("a.tsv", FILES["provenance.tsv"])
    assert list(read_segments(path, "src")) == GERMAN
    assert list(read_segments(path, "ref")) == list(read_segments(path, "hyp")) == ENGLISH
    assert list(read_segments(path, "src", "en")) == ENGLISH


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain.tsv", (None, None)),
        ("header-brackets.tsv", ("en-US", "de")),
        ("corpus.en-de.tsv", ("en", "de")),
        ("nested.jsonl", ("en", "de")),
        ("title.xlsx", ("en", "de")),
        ("opus.zip", ("de", "en")),
    ],
)
def test_detect_language_pair_follows_the_file(file, name, expected):
    assert detect_language_pair([file(name, FILES[name])]) == expected


@pytest.mark.parametrize(
    "name", ["header-englisch.tsv", "corpus.en-de.tsv", "nested.jsonl", "title.xlsx", "opus.zip"]
)
def test_contradicting_language_is_an_error_naming_both(file, refused, name):
    path = file(name, FILES[name])
    with refused(name, "'fr'", "de"):
        list_pairs(path, src_lang="fr")
    with refused(name, "'fr'", "de"):
        list(read_segments(path, "src", "fr"))


def test_one_expected_language_makes_a_header(file):
    assert list_pairs(file("a.tsv", format_rows("{en}\t{de}", "English\tSatz\n"))) == PAIRS
    assert list(read_segments(file("a.tsv", "id\ten\nHalo\tHello\n"), "src", "en")) == ["Hello"]


def test_requested_region_does_not_fall_back_to_another(file, refused):
    with refused("'en-GB'", "en-US"):
        list_pairs(file("a.tsv", FILES["header-brackets.tsv"]), tgt_lang="en-GB")


def test_aligned_files_follow_their_names(file, refused):
    german, english = file("v.de", "\n".join(GERMAN)), file("v.en", "\n".join(ENGLISH))
    assert list_pairs(english, german) == list_pairs(german, english) == PAIRS
    assert list_pairs(english, file("v.txt", "\n".join(GERMAN))) == PAIRS
    assert detect_language_pair([english, german]) == ("en", "de")
    with refused("v.de is 'de'", "'fr'"):
        list_pairs(german, english, src_lang="fr")
    with refused("v.en is 'en'", "'de'"):
        read_segments(english, "src", "de")


def test_several_corpora_are_concatenated(file, refused):
    first, second = file("1.tsv", "Hund\tdog\nKatze\tcat\n"), file("2.tsv", "Maus\tmouse\n")
    german, english = file("a.de", "Kuh\n"), file("a.en", "cow\n")
    expected = [("Hund", "dog"), ("Katze", "cat"), ("Kuh", "cow"), ("Maus", "mouse")]
    assert list_pairs(first, english, german, second) == expected
    assert list_pairs(second, german, english, blanks=True) == [expected[3], ("", ""), expected[2]]
    with refused("a.de holds one language"):
        list_pairs(german, first)


def test_tables_of_one_language_are_aligned(file):
    german = file("a.csv", format_rows("{n},{de}", "id,text\n"))
    assert list_pairs(german, file("b.jsonl", format_rows('{{"text": "{en}"}}'))) == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        "Hund\tdog\nKatze\tcat\nText\ttext\nOutput\tinput\nMaus\tmouse",
        "Deutsch\tGerman\nMaus\tmouse",
        "Text\ttext\nMaus\tmouse",
        "Es\tIt\nMaus\tmouse",
        "Ja\tYes\nNein\tNo",
        "1\tone\n2\ttwo",
        '"Hi\tHallo\nMaus\tmouse\nBye"\tTschüss',
        'Hi\t"Hallo\nMaus\tmouse\nBye\tTschüss"',
        '"Hi\tHallo"\nMaus\tmouse',
        '"Ja, gut."\t"Yes, fine."\nNein, danke.\tNo, thanks.',
    ],
)
def test_false_headers_and_unmatched_quotes_stay_data(file, text):
    expected = [tuple(line.split("\t")) for line in text.split("\n")]
    assert list_pairs(file("a.tsv", text)) == expected


def test_tsv_cell_may_hold_a_quoted_newline(file):
    text = 'a\tb\n"The shop is closed.\n"\tZu.\nc\t"one\n\ntwo"\n"d\ne"\t"f\ng"\n'
    expected = [("a", "b"), ("The shop is closed.", "Zu."), ("c", "one two"), ("d e", "f g")]
    assert list_pairs(file("quoted-newline.tsv", text)) == expected


def test_tsv_cells_that_excel_quoted_for_a_comma_are_unquoted(file):
    text = '"Ja, gut."\tFine.\nNein.\t"No, thanks."\n'
    assert list_pairs(file("a.txt", text)) == [("Ja, gut.", "Fine."), ("Nein.", "No, thanks.")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "One\tline"),
        ("a.txt", "Name:\tTom\nA plain line\n\nAnother"),
        ("a.txt", "\tIndented\n\tAlso indented"),
        ("a.txt", "1.\tFirst\n2.\tSecond"),
        ("a.txt", "Yes, please\nNo, thanks"),
        ("a.txt", "English\nGerman"),
        ("a.txt", "Deutsch, bitte\nJa, gern"),
        ("a.de", "a\tb\nc\td"),
    ],
)
def test_plain_text_with_separators_stays_plain_text(file, name, text):
    assert list(read_segments(file(name, text), "src", "de")) == text.split("\n")


@pytest.mark.parametrize(
    ("name", "content", "parts"),
    [
        ("a.csv", 'a,b\n"c,d\ne,f\n', ["line 2", "unmatched quote"]),
        ("a.csv", "a,b\nc,d\ne,f,g\n", ["line 3", "2 comma-separated columns, found 3"]),
        ("a.tsv", "a\tb\tc\nd\te\tf\n", ["3 columns", "header"]),
        ("a.txt", "Yes, please\nNo, thanks\n", ["line 1", "2 tab-separated columns"]),
        ("a.jsonl", '{"de": "a", "en": "b"}\n\n{"de": "c', ["line 3", "not valid JSON"]),
        ("a.jsonl", '{"de": "a", "en": ["b"]}\n' * 2, ["line 1", "'en'", "list"]),
        ("a.jsonl", '{"de": "a", "en": "\\ud83d"}\n', ["line 1", "surrogates"]),
        ("a.xlsx", "a\tb\n", ["not a zip file"]),
        ("a.xlsx", build_zip({"a": "b"}), ["not a valid xlsx"]),
        ("a.parquet", "a\tb\n", ["not a valid Parquet"]),
        ("a.zip", build_zip({"README": "b"}), ["no corpus"]),
        ("a.zip", build_zip({"a.de": "1\n2", "a.en": "1"}), ["a.de has 2", "a.en has 1"]),
        ("a.xls", "a\tb\n", [".xlsx"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_files_are_refused_with_the_cause(file, refused, name, content, parts):
    with refused(name, *parts):
        list_pairs(file(name, content))


def test_missing_side_is_empty_so_that_it_is_counted(file):
    text = '{"de": "a", "en": null}\n{"de": "b"}\n{"de": 42, "en": "42"}\n'
    assert list_pairs(file("a.jsonl", text)) == [("a", ""), ("b", ""), ("42", "42")]
    content = build_workbook(a=[["de", "en"], ["a"], [], ["b", "#N/A"], [42, True, "a remark"]])
    assert list_pairs(file("a.xlsx", content)) == [("a", ""), ("b", ""), ("42", "TRUE")]


def test_skipped_rows_and_sheets_are_reported_once(file, warnings):
    path = file("title.xlsx", FILES["title.xlsx"])
    assert list_pairs(path) == list_pairs(path)
    assert warnings == [
        f"{path}: reading 1 of 2 sheets: data",
        f"{path}, sheet 'data': skipped 1 title row(s) above the header",
    ]


def test_csv_cell_that_spans_complete_rows_is_reported(file, warnings):
    assert list_pairs(file("a.csv", 'a,"b\nc,d"\n')) == [("a", "b c,d")]
    assert "lines 1 to 2 are read as one row" in warnings[0]


def test_read_evaluation_takes_references_and_systems_from_tables(file, refused):
    test_set, hypotheses = file("t.tsv", FILES["plain.tsv"]), file("h.en", "\n".join(ENGLISH))
    assert read_evaluation([hypotheses], [test_set], "en")[1:] == ([ENGLISH], [ENGLISH])
    path = file("a.csv", "source,ref1,ref2,mt\na,b,c,d\n")
    assert read_evaluation([path], [path]) == ([str(path)], [["d"]], [["b"], ["c"]])
    with refused("h.en is 'en'", "'de'"):
        read_evaluation([hypotheses], [file("r.de", "\n".join(GERMAN))])


@pytest.mark.parametrize("name", ["plain.xlsx", "flat.parquet"])
def test_missing_extra_is_named(file, refused, monkeypatch, name):
    for module in ("openpyxl", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with refused(name, "nmt-core[tables]"):
        list_pairs(file(name, FILES[name]))


def test_reading_text_imports_no_table_library(file):
    path = file("a.tsv", FILES["plain.tsv"])
    code = (
        "import sys; from nmt_core.data.formats import read_pairs;"
        "list(read_pairs(sys.argv[1:], 'de', 'en'));"
        "print({'openpyxl', 'pyarrow', 'torch', 'lxml', 'language_data'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "set()\n"


CELL = '<c r="{}" t="inlineStr"><is><t>text</t></is></c>'
OVERSIZED_FILES = {
    "bomb.zip": lambda: build_zip({"a.de": "\n" * 30_000_000, "a.en": ""}),
    "bomb.xlsx": lambda: build_workbook_from_xml("<row>" + "<c/>" * 7_000_000 + "</row>"),
    "long.xlsx": lambda: build_workbook_from_xml(
        f'<row r="2000000000">{CELL.format("A2000000000")}</row>'
    ),
    "wide.xlsx": lambda: build_workbook_from_xml(f'<row r="1">{CELL.format("XFD1")}</row>'),
    "sparse.xlsx": lambda: build_workbook_from_xml(
        "".join(f'<row r="{n}"><c r="XFD{n}"/></row>' for n in range(1, 5000))
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_files_are_refused_under_a_memory_cap(file, refused, name):
    path = file(name, OVERSIZED_FILES[name]())
    tracemalloc.start()
    try:
        with refused(name, "limit"):
            list_pairs(path)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_archive_size_limit_is_exact(file, refused, monkeypatch):
    path = file("a.zip", build_zip({"a.de": "Hund", "a.en": "dog"}))
    monkeypatch.setattr(archive, "MAX_ARCHIVE_SIZE", 7)
    assert list_pairs(path) == [("Hund", "dog")]
    monkeypatch.setattr(archive, "MAX_ARCHIVE_SIZE", 6)
    with refused("7 bytes", "limit is 6"):
        list_pairs(path)


def build_records(pairs):
    return [{"translation": {"en": en, "de": de}} for de, en in pairs]


def build_rows(pairs):
    return [("id", "en", "de"), *((n, en, de) for n, (de, en) in enumerate(pairs))]


WRITERS = {
    "comma.csv": lambda pairs: build_csv(build_rows(pairs)),
    "semicolon.csv": lambda pairs: build_csv(build_rows(pairs), delimiter=";"),
    "headerless.csv": lambda pairs: build_csv(pairs, delimiter=";"),
    "minimal.tsv": lambda pairs: build_csv(build_rows(pairs), delimiter="\t"),
    "quoted.tsv": lambda pairs: build_csv(pairs, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda pairs: "\n".join(map(json.dumps, build_records(pairs))),
    "a.json": lambda pairs: json.dumps(build_records(pairs), ensure_ascii=False, indent=1),
    "a.parquet": lambda pairs: build_parquet(build_records(pairs)),
    "a.xlsx": lambda pairs: build_workbook(a=build_rows(pairs)),
}


def generate_pairs(seed, alphabet):
    generator = random.Random(seed)

    def generate_text():
        return "".join(generator.choices(alphabet, k=generator.randint(1, 6)))

    return [(generate_text(), generate_text()) for _ in range(generator.choice([8, 150]))]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", WRITERS)
def test_random_pairs_survive_a_round_trip(file, name, seed):
    alphabet = [*"aß何😀\"',;\\<&", "a b", "a\u2028b", "a\nb", "a\tb"]
    if name.endswith(".tsv"):  # a tab and a line break in one row look like two rows
        alphabet.remove(["a\nb", "a\tb"][seed % 2])
    pairs = generate_pairs(seed, alphabet)
    expected = [tuple(text.replace("\n", " ") for text in pair) for pair in pairs]
    assert list_pairs(file(name, WRITERS[name](pairs))) == expected


@pytest.mark.parametrize("seed", range(20))
def test_unquoted_tsv_and_zip_keep_every_row_and_quote(file, seed):
    pairs = generate_pairs(seed, ['"a', 'a"a', ",", ";", " 何", 'a" ', ' a"', "\u2028a"])
    pairs = [pair for pair in pairs if '""' not in "".join(pair)]
    assert list_pairs(file("a.tsv", "\n".join(map("\t".join, pairs)))) == pairs
    german, english = ("\n".join(side) for side in zip(*pairs, strict=True))
    assert list_pairs(file("a.zip", build_zip({"a.en": english, "a.de": german}))) == pairs


def test_source_and_target_files_are_plain_text_even_with_tabs(file):
    lines = ["One.\tTwo.", "Three.\tFour.", "Five.\tSix."]
    path = file("train.source", "\n".join(lines))
    assert is_table(file("train.txt", "\n".join(lines)), ["en", "de"], None)
    assert not is_table(path, ["en", "de"], None)
