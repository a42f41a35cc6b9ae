import gzip

import pytest

from nmt_core.data.arguments import complete_languages
from nmt_core.data.formats import detect_language_pair, read_evaluation, read_pairs, read_segments

PAIRS = [("Hallo", "Hello"), ("Danke", "Thanks")]


def list_pairs(*paths, src="de", tgt="en"):
    return list(read_pairs(paths, src, tgt))


def test_unequal_line_counts_error_names_files_and_counts(file, refused):
    with refused("a.de has 3", "a.en has 2"):
        list_pairs(file("a.de", "1\n2\n3\n"), file("a.en", "1\n2\n"))


def test_trailing_blank_lines_are_ignored(file):
    assert list_pairs(file("a.de", "Hallo\nDanke\n\n \n"), file("a.en", "Hello\nThanks")) == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        "Hallo\tHello\nDanke\tThanks",
        "\ufeff\r\nHallo\tHello\r\n\t\r\nDanke\tThanks\t\t\r\n",
        "source\ttarget\nHallo\tHello\nDanke\tThanks\n",
        '"Hallo"\t"Hello"\n"Danke"\t"Thanks"\n',
        "My corpus\nmade\ttoday\n\nsource_text\tTarget sentence\nHallo\tHello\nDanke\tThanks\n",
        "German\tEnglish\nHallo\tHello\nDanke\tThanks\n",
        "EN\tde_DE\nHello\tHallo\nThanks\tDanke\n",
    ],
)
def test_tsv_variants_give_the_same_pairs(file, text):
    assert list_pairs(file("A.TSV", text)) == PAIRS
    assert list_pairs(file("a.tsv.gz", gzip.compress(text.encode()))) == PAIRS


def test_tsv_quotes_are_text_unless_a_spreadsheet_doubled_them(file):
    text = '"Hi\tHallo\n"Ja"\t"Yes"\n"Er sagt ""ja"""\t""\n'
    assert list_pairs(file("a.tsv", text)) == [
        ('"Hi', "Hallo"),
        ('"Ja"', '"Yes"'),
        ('Er sagt "ja"', '""'),
    ]


@pytest.mark.parametrize(("text", "line"), [("My corpus\na\tb\n", 1), ("a\tb\n\na\tb\tc\n", 3)])
def test_wrong_column_count_names_the_line(file, refused, text, line):
    with refused(f"a.tsv, line {line}", "columns"):
        list_pairs(file("a.tsv", text))


TMX = """<?xml version="1.0" encoding="{}"?><tmx version="1.4"><header/><body>
<tu><tuv xml:lang="EN-US"><seg>A <bpt i="1">&lt;b></bpt>big<ept i="1">&lt;/b></ept> <hi>R&amp;D</hi>
  lab</seg></tuv><tuv xml:lang="de-DE"><note>no</note><seg>Ein großes Labor</seg></tuv></tu>
<tu><tuv lang="en"><seg>Alone</seg></tuv><tuv lang="fr"><seg>Seul</seg></tuv></tu>
</body></tmx>"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tmx_is_read_in_its_declared_encoding(file, encoding):
    path = file("a.TMX", TMX.format(encoding).encode(encoding))
    assert list_pairs(path) == [("Ein großes Labor", "A big R&D lab"), ("", "Alone")]


def test_tmx_missing_language_or_truncation_is_refused(file, refused):
    with refused("a.tmx", "no 'ja' text", "fr"):
        list_pairs(file("a.tmx", TMX.format("utf-8")), src="ja")
    with refused("a.tmx", "not well-formed", "line 2"):
        list_pairs(file("a.tmx", TMX.format("utf-8")[:100]))


def build_sgml(*documents):
    return "".join(
        f'<DOC sysid="s" docid="{name}">\n<p>\n<seg id="1">{text}</seg>\n</p>\n</DOC>\n'
        for name, text in documents
    )


def test_sgml_is_matched_by_document(file, refused):
    reference = file("ref.sgm", build_sgml(("a", "R&D &amp; <more>"), ("b", "two")))
    system = file("hyp.sgm", build_sgml(("b", "2"), ("a", "1")))
    assert read_evaluation([system], [reference])[1:] == ([["1", "2"]], [["R&D & <more>", "two"]])
    with refused("short.sgm", "document b"):
        read_evaluation([file("short.sgm", build_sgml(("a", "1")))], [reference])


def test_wmt_xml_holds_sources_references_and_systems(file):
    def build_element(tag, attribute, words):
        return f'<{tag} {attribute}><p><seg id="1">{words}</seg></p></{tag}>'

    inner = build_element("src", "", "Hallo") + build_element("ref", 'translator="A"', "Hello")
    inner += build_element("ref", 'translator="B"', "Hi") + build_element(
        "hyp", 'system="X"', "Hey"
    )
    suite = f'<doc id="t" testsuite="y">{build_element("src", "", "extra")}</doc>'
    path = file("t.xml", f'<dataset><doc id="d">{inner}</doc>{suite}</dataset>')
    assert list_pairs(path) == [("Hallo", "Hello")]
    assert read_evaluation([path], [path]) == ([f"{path}:X"], [["Hey"]], [["Hello"], ["Hi"]])


def test_public_files_have_their_published_sizes(real_corpus):
    assert len(list_pairs(real_corpus("formats/tmx/all.en-fr.tmx"), src="en", tgt="fr")) == 3071
    source, reference = (
        real_corpus(f"formats/sgml/newstest2019-ende-{n}.sgm") for n in ("src.en", "ref.de")
    )
    assert len(list_pairs(source, reference)) == 75
    everything = real_corpus("formats/wmt-xml/newstest2021.ja-en.all.xml")
    names, systems, references = read_evaluation([everything], [everything])
    assert (len(names), len(systems[0]), len(references)) == (16, 1005, 1)


def test_several_translation_memories_are_concatenated(file):
    first, second = (file(name, TMX.format("utf-8")) for name in ("a.tmx", "b.tmx"))
    assert list_pairs(first, second) == list_pairs(first) + list_pairs(second)
    assert list(read_segments(first, "src", "en")) == ["A big R&D lab", "Alone"]


def test_wmt_xml_is_aligned_with_a_text_reference_or_itself(file):
    source, reference = (
        '<src lang="de"><seg id="1">Hallo</seg></src>',
        '<ref lang="en"><seg id="1">Hello</seg></ref>',
    )
    path = file("t.xml", f'<dataset><doc id="d">{source}{reference}</doc></dataset>')
    assert list_pairs(path, path) == [("Hallo", "Hello")]
    assert list_pairs(path, file("r.en", "Hi")) == [("Hallo", "Hi")]
    assert list_pairs(path, src="en", tgt="de") == [("Hello", "Hallo")]
    assert detect_language_pair([path]) == ("de", "en")


def test_made_up_language_tag_does_not_prevent_a_swap(file):
    paths = file("t.en", "Hello"), file("t.xx", "Olleh")
    assert list_pairs(*paths, src="xx", tgt="en") == [("Olleh", "Hello")]
    assert list_pairs(*paths, src="en", tgt="xx") == [("Hello", "Olleh")]
    assert complete_languages("xx", None, ("en", "xx")) == ("xx", "en")


def test_hypothesis_suffix_mt_is_not_maltese(file, refused):
    hypothesis, reference = file("out.mt", "Hallo"), file("t.tsv", "en\tde\nHello\tHallo!\n")
    for language in ("de", None):
        _, *texts = read_evaluation([hypothesis], [reference], language)
        assert texts == [[["Hallo"]], [["Hallo!"]]]
    with refused("ref.mt", "'mt'", "'de'"):
        read_evaluation([hypothesis], [file("ref.mt", "Bongu")], "de")


def test_tmx_reports_repeated_language_in_a_unit(file, capsys):
    variants = [("en", "Hello"), ("de", "Servus"), ("de", "Hallo")]
    unit = "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in variants)
    path = file("a.tmx", f"<tmx><header/><body><tu>{unit}</tu></body></tmx>")
    assert list_pairs(path) == [("Hallo", "Hello")]
    assert "a.tmx: skipped 1 <tuv>" in capsys.readouterr().err
