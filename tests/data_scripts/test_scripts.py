"""The scripts, on miniature archives in the publishers' layouts, served from loopback."""

import gzip
import hashlib
import io
import json
import re
import runpy
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import count
from pathlib import Path

import pytest

from common import archives
from common.build import main
from nmt_core import load_corpus, read_lines, train
from nmt_core.data.large_corpora import LARGE_CORPORA, get_script_path

ROOT = Path(__file__).parents[2]
SENTENCES = {
    "en": "The old woman is waiting for train number {} to the city.",
    "de": "Die alte Frau wartet auf den Zug Nummer {} in die Stadt.",
    "ro": "Femeia bătrână așteaptă trenul numărul {} către oraș.",
    "tr": "Yaşlı kadın şehre giden {} numaralı treni bekliyor.",
    "vi": "Bà cụ đang đợi chuyến tàu số {} đi vào thành phố .",
    "zh": "那位老太太正在等开往城里的第{}号火车。",
    "ja": "おばあさんは町へ行く{}番の電車を待っています。",
}
NUMBERS = count(1000)


def generate_lines(languages, line_count=3):
    """Return `line_count` unique parallel lines for each of the space-separated `languages`."""
    numbers = [next(NUMBERS) for _ in range(line_count)]
    return {code: [SENTENCES[code].format(k) for k in numbers] for code in languages.split()}


def build_aligned_files(pattern, languages):
    return {
        pattern.format(code): "\n".join(lines) + "\n"
        for code, lines in generate_lines(languages).items()
    }


def build_tsv(layout, languages):
    lines_by_language = generate_lines(languages)
    return "".join(
        layout.format(**{code: lines[i] for code, lines in lines_by_language.items()}) + "\n"
        for i in range(3)
    )


def build_sgml_files(names, languages):
    def format_document(lines):
        body = "".join(f'<seg id="{i}"> {line} </seg>\n' for i, line in enumerate(lines, 1))
        return f'<srcset setid="x">\n<doc docid="7" genre="news">\n<p>\n{body}</p>\n</doc></srcset>'

    return dict(zip(names, map(format_document, generate_lines(languages).values()), strict=True))


def build_wmt_test_set(stem, source, target):
    return build_sgml_files(
        [f"{stem}-src.{source}.sgm", f"{stem}-ref.{target}.sgm"], f"{source} {target}"
    )


def build_ted_files(pair, year, sets):
    tags = "<url>http://example.org/1</url>\n<talkid>1</talkid>\n <title>{}</title>\n"
    titles = generate_lines("de en", 1)
    files = {
        f"{pair}/train.tags.{pair}.{code}": tags.format(*titles[code]) + "\n".join(lines) + "\n"
        for code, lines in generate_lines("de en", 25).items()
    }
    for name in sets:
        names = [f"{pair}/IWSLT{year}.{name}.{pair}.{code}.xml" for code in ("de", "en")]
        files |= build_sgml_files(names, "de en")
    return files


def pack_archive(name, content):
    """Return a string `content` as gzip, and a dict of members as zip or tgz, by `name`."""
    if isinstance(content, str):
        return gzip.compress(content.encode())
    members = {
        k: v.encode() if isinstance(v, str) else pack_archive(k, v) for k, v in content.items()
    }
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


WMT, OPUS = "data.statmt.org", "object.pouta.csc.fi/OPUS"
W16, W17, W19, W20 = (f"{WMT}/wmt{year}/translation-task" for year in (16, 17, 19, 20))
EN_VI = archives.EN_VI.removeprefix("https://")
XLIFF = '<trans-unit>\n<source xml:lang="de">{de}</source>\n<target xml:lang="en">{en}</target>'
WIKIMATRIX = f"{W20}/WikiMatrix/WikiMatrix.v1"
ARCHIVES = {
    "statmt.org/wmt13/training-parallel-europarl-v7.tgz": build_aligned_files(
        "training/europarl-v7.de-en.{}", "de en"
    ),
    "statmt.org/wmt13/training-parallel-commoncrawl.tgz": build_aligned_files(
        "commoncrawl.de-en.{}", "de en"
    ),
    "statmt.org/wmt14/training-parallel-nc-v9.tgz": build_aligned_files(
        "training/news-commentary-v9.de-en.{}", "de en"
    ),
    "statmt.org/wmt13/test.tgz": build_sgml_files(
        [f"test/newstest2013-src.{c}.sgm" for c in ("de", "en")], "de en"
    ),
    "statmt.org/wmt14/test-full.tgz": build_wmt_test_set("test-full/newstest2014-deen", "en", "de"),
    f"{W16}/training-parallel-ep-v8.tgz": build_aligned_files(
        "training-parallel-ep-v8/europarl-v8.ro-en.{}", "ro en"
    ),
    f"{W16}/dev.tgz": build_wmt_test_set("dev/newsdev2016-enro", "en", "ro"),
    f"{W16}/test.tgz": build_wmt_test_set("test/newstest2016-enro", "en", "ro")
    | build_wmt_test_set("test/newstest2016-entr", "en", "tr"),
    f"{OPUS}-SETIMES/v2/moses/en-ro.txt.zip": build_aligned_files("SETIMES.en-ro.{}", "en ro"),
    f"{OPUS}-SETIMES/v2/moses/en-tr.txt.zip": build_aligned_files("SETIMES.en-tr.{}", "en tr"),
    f"{OPUS}-UNPC/v1.0/moses/en-zh.txt.zip": build_aligned_files("UNPC.en-zh.{}", "en zh"),
    f"{W17}/training-parallel-nc-v12.tgz": build_aligned_files(
        "training/news-commentary-v12.zh-en.{}", "zh en"
    ),
    f"{W17}/dev.tgz": build_wmt_test_set("dev/newsdev2017-zhen", "zh", "en"),
    f"{W17}/test.tgz": build_wmt_test_set("test/newstest2017-zhen", "zh", "en")
    | build_wmt_test_set("test/newstest2017-entr", "en", "tr"),
    "www.statmt.org/europarl/v10/training/europarl-v10.de-en.tsv.gz": build_tsv(
        "{de}\t{en}\tep-1\t1\t\t", "de en"
    )
    + "\n",
    f"{WMT}/news-commentary/v15/training/news-commentary-v15.de-en.tsv.gz": build_tsv(
        "{de}\t{en}", "de en"
    ),
    f"{WMT}/news-commentary/v15/training/news-commentary-v15.en-ja.tsv.gz": build_tsv(
        "{en}\t{ja}", "en ja"
    ),
    f"{WMT}/wikititles/v2/wikititles-v2.de-en.tsv.gz": build_tsv("{de}\t{en}", "de en"),
    f"{WMT}/wikititles/v2/wikititles-v2.ja-en.tsv.gz": build_tsv("{ja}\t{en}", "en ja"),
    f"{W20}/rapid/RAPID_2019.de-en.xlf.gz": build_tsv(XLIFF, "de en"),
    f"{WIKIMATRIX}.de-en.langid.tsv.gz": build_tsv("1.2\t{de}\t{en}\tde\ten", "de en"),
    f"{WIKIMATRIX}.en-ja.langid.tsv.gz": build_tsv("1.2\t{en}\t{ja}\ten\tja", "en ja"),
    "s3.amazonaws.com/web-language-models/paracrawl/release5.1/en-de.txt.gz": build_tsv(
        "{en}\t{de}", "de en"
    ),
    "www.phontron.com/kftt/download/kftt-data-1.0.tar.gz": build_aligned_files(
        "kftt-data-1.0/data/orig/kyoto-train.{}", "en ja"
    ),
    "nlp.stanford.edu/projects/jesc/data/split.tar.gz": {
        "split/train": build_tsv("{en}\t{ja}", "en ja")
    },
    "www.kecl.ntt.co.jp/icl/lirg/jparacrawl/release/2.0/bitext/en-ja.tar.gz": {
        "en-ja/en-ja.bicleaner05.txt": build_tsv("example.org\t0.7\t{en}\t{ja}", "en ja")
    },
    f"{W19}/test.tgz": build_wmt_test_set("sgm/newstest2019-ende", "en", "de")
    | build_wmt_test_set("sgm/newstest2019-deen", "de", "en"),
    f"{W20}/dev.tgz": build_wmt_test_set("dev/newsdev2020-enja", "en", "ja")
    | build_wmt_test_set("dev/newsdev2020-jaen", "ja", "en"),
    f"{W20}/test.tgz": {
        name: text
        for a, b in (("en", "de"), ("de", "en"), ("en", "ja"), ("ja", "en"))
        for name, text in build_wmt_test_set(f"sgm/newstest2020-{a}{b}", a, b).items()
    },
    "dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz": build_ted_files(
        "de-en", 14, ["TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"]
    ),
    "wit3.fbk.eu/2016-01/2016-01.tgz": {
        "2016-01/texts/en/de/en-de.tgz": build_ted_files(
            "en-de", 16, ["TED.tst2013", "TED.tst2014"]
        )
    },
    f"{EN_VI}/train-en-vi.tgz": build_aligned_files("train.{}", "en vi"),
    f"{EN_VI}/dev-2012-en-vi.tgz": build_aligned_files("tst2012.{}", "en vi"),
    f"{EN_VI}/test-2013-en-vi.tgz": build_aligned_files("tst2013.{}", "en vi"),
}
for code in ("en", "de", "ja"):  # three new lines, one of them twice, and the test sentences
    tests = "".join(v for k, v in ARCHIVES[f"{W20}/test.tgz"].items() if k.endswith(f".{code}.sgm"))
    crawl = generate_lines(code)[code]
    name = f"{WMT}/news-crawl/{code}/news.2019.{code}.shuffled.deduped.gz"
    ARCHIVES[name] = "\n".join([*crawl, crawl[0], *re.findall("<seg.*?>(.*)</seg>", tests)])


class SilentHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_): ...


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """Return the served directory, and register the checksums of its miniature archives."""
    for name, content in ARCHIVES.items():
        (tmp_path / "served" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "served" / name).write_bytes(pack_archive(name, content))
    for url in archives.CHECKSUMS:
        content = (tmp_path / "served" / url.removeprefix("https://")).read_bytes()
        monkeypatch.setitem(archives.CHECKSUMS, url, hashlib.md5(content).hexdigest())
    monkeypatch.setenv("NMT_DOWNLOADS", str(tmp_path / "downloads"))
    return tmp_path / "served"


@pytest.fixture
def run_data_script(served_directory, capsys):
    with HTTPServer(("127.0.0.1", 0), partial(SilentHandler, directory=served_directory)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()

        def run_script(name):
            benchmark = runpy.run_path(str(ROOT / get_script_path(name)))["BENCHMARK"]
            return main(
                benchmark, "", [*run_script.mirror, "--workers", "1"]
            ), capsys.readouterr().err

        run_script.mirror = ["--mirror", f"http://127.0.0.1:{http.server_port}"]
        yield run_script
        http.shutdown()


EXPECTED_SIZES = {
    "iwslt14-de-en": (25, 1, 15),
    "iwslt15-en-vi": (3, 3, 3),
    "iwslt16-en-de": (25, 3, 3),
    "wmt14-en-de": (9, 3, 3),
    "wmt16-en-ro": (6, 3, 3),
    "wmt17-en-tr": (3, 3, 3),
    "wmt17-zh-en": (6, 3, 3),
    "wmt20-en-de": (21, 3, 3),
    "wmt20-en-ja": (18, 3, 3),
}


@pytest.mark.parametrize("name", LARGE_CORPORA)
def test_script_writes_every_pair_in_the_correct_direction(run_data_script, name):
    status, stderr = run_data_script(name)
    assert status == 0, stderr
    corpus = load_corpus(name)
    assert tuple(map(len, (corpus.train, corpus.valid, corpus.test))) == EXPECTED_SIZES[name]
    for pair in (*corpus.train, *corpus.valid, *corpus.test):
        number = "".join(filter(str.isdigit, pair[0]))
        assert pair == tuple(
            SENTENCES[code].format(number) for code in LARGE_CORPORA[name].languages
        )


def test_news_crawl_is_filtered_and_the_corpus_trains(run_data_script, served_directory):
    run_data_script("wmt20-en-de")
    directory = served_directory.parent / "downloads" / "prepared" / "wmt20-en-de"
    report = json.loads((directory / "report.json").read_text())
    assert report["mono.de"] == {"kept": 3, "dropped": {"duplicate": 1, "held out": 6}}
    assert (len(read_lines(directory / "mono.de")), len(report["sha256"])) == (3, 11)
    run = train(data="wmt20-en-de", src_lang="de", out=served_directory / "run", steps=1, width=8)
    assert run.translator().text.tgt_lang == "en"


COMMON_CRAWL = "statmt.org/wmt13/training-parallel-commoncrawl.tgz"


@pytest.mark.parametrize(
    ("name", "corrupt_bytes", "message"),
    [
        ("statmt.org/wmt13/test.tgz", lambda data: data + b"x", "wrong checksum"),
        (COMMON_CRAWL, lambda data: data[:-20], "commoncrawl.tgz is corrupt"),
        (COMMON_CRAWL, lambda data: data[:-8] + b"\0" * 8, "commoncrawl.tgz is corrupt"),
        (COMMON_CRAWL, lambda _: b"<html>Moved</html>", "commoncrawl.tgz is corrupt"),
        (
            COMMON_CRAWL,
            lambda _: pack_archive("", {"../../../escaped": "x"}),
            "has no member commoncrawl",
        ),
        (
            COMMON_CRAWL,
            lambda _: pack_archive("", ARCHIVES[COMMON_CRAWL] | {"commoncrawl.de-en.de": "a"}),
            "differ",
        ),
    ],
)
def test_invalid_archive_is_reported_and_nothing_is_prepared(
    run_data_script, served_directory, refused, name, corrupt_bytes, message
):
    (served_directory / name).write_bytes(corrupt_bytes((served_directory / name).read_bytes()))
    status, stderr = run_data_script("wmt14-en-de")
    assert status == 1 and message in stderr.split("\n")[-2]
    assert not [
        *served_directory.parent.rglob("escaped"),
        *served_directory.parent.rglob("*.partial"),
    ]
    with refused("has not been prepared"):
        load_corpus("wmt14-en-de")


def test_symlink_in_archive_is_not_followed(run_data_script, served_directory):
    with tarfile.open(served_directory / COMMON_CRAWL, "w:gz") as archive:
        link = tarfile.TarInfo("commoncrawl.de-en.en")
        link.type, link.linkname = tarfile.SYMTYPE, __file__
        archive.addfile(link)
    assert "has no member" in run_data_script("wmt14-en-de")[1]


def test_script_runs_with_workers_and_reuses_cached_downloads(run_data_script, served_directory):
    run_data_script("wmt14-en-de")
    (served_directory / COMMON_CRAWL).unlink()
    assert run_data_script("wmt14-en-de")[0] == 0
    command = [
        sys.executable,
        ROOT / get_script_path("iwslt14-de-en"),
        *run_data_script.mirror,
        "--workers",
        "2",
    ]
    subprocess.run(command, cwd=served_directory, check=True)
    assert len(load_corpus("iwslt14-de-en").train) == 25


def test_iwslt15_test_sets_match_their_checksums(real_corpus, tmp_path, monkeypatch):
    directory = real_corpus("iwslt15-en-vi")
    monkeypatch.setenv("NMT_DOWNLOADS", str(tmp_path))
    (tmp_path / "archives" / EN_VI).parent.mkdir(parents=True)
    (tmp_path / "archives" / EN_VI).symlink_to(directory)
    benchmark = runpy.run_path(str(ROOT / get_script_path("iwslt15-en-vi")))["BENCHMARK"]
    cache = archives.ArchiveCache(tmp_path, mirror="http://127.0.0.1:1")
    splits = [list(source.iter_rows(cache)) for source in (*benchmark.valid, *benchmark.test)]
    assert [len(rows) for rows in splits] == [1553, 1268]
    assert not re.search("&apos;|&quot;|&#91;", str(splits))


def test_iwslt15_decodes_moses_entities(run_data_script, served_directory):
    name = f"{EN_VI}/train-en-vi.tgz"
    members = {
        "train.en": "It &apos;s &quot; A &amp; B &quot;\n",
        "train.vi": "&#91; A và B &#93;\n",
    }
    (served_directory / name).write_bytes(pack_archive(name, members))
    assert run_data_script("iwslt15-en-vi")[0] == 0
    assert list(load_corpus("iwslt15-en-vi").train) == [('It \'s " A & B "', "[ A và B ]")]


def test_iwslt14_takes_every_23rd_pair_after_fairseq_cleaning(run_data_script, served_directory):
    name, lines = (
        "dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz",
        generate_lines("de en", 46),
    )
    rejected = {
        "de": ["", "Ja, ja, ja.", "Wort " * 176],  # 0, 6 and 176 tokens
        "en": ["Hello.", "Yes yes yes", "word " * 176],  # 2, 3 and 176 tokens
    }
    members = dict(ARCHIVES[name])
    for code, (title, description, *sentences) in lines.items():
        header = ["<url>http://example.org/1</url>", "<keywords>a</keywords>", "<talkid>1</talkid>"]
        header += [f"<title>{title}</title>", f"<description>{description}</description>"]
        members[f"de-en/train.tags.de-en.{code}"] = "\n".join(header + rejected[code] + sentences)
    (served_directory / name).write_bytes(pack_archive(name, members))
    status, stderr = run_data_script("iwslt14-de-en")
    assert status == 0 and "3 prefilter" in stderr
    corpus, pairs = load_corpus("iwslt14-de-en"), list(zip(*lines.values(), strict=True))
    assert list(corpus.valid) == [pairs[22], pairs[45]]
    assert list(corpus.train) == pairs[:22] + pairs[23:45]


def test_script_keeps_user_directory_named_scratch(run_data_script, served_directory):
    notes = served_directory.parent / "downloads/prepared/wmt17-en-tr/scratch/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("user data")
    assert run_data_script("wmt17-en-tr")[0] == 0
    assert notes.read_text() == "user data"
