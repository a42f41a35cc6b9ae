import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import combinations

import pytest

from nmt_core import load_corpus, read_lines
from nmt_core.data.downloads import download_file

CONTENT = b"a small corpus\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def retry_without_delay(monkeypatch):
    monkeypatch.setattr("nmt_core.data.downloads.RETRY_DELAYS", (0, 0))


@pytest.fixture(scope="module")
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", len(CONTENT))
            self.end_headers()
            self.wfile.write(CONTENT[:5] if self.path == "/cut" else CONTENT)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_download_is_cached_and_verified(server, tmp_path, refused):
    path = tmp_path / "new" / "file"
    assert download_file(f"{server}/whole", SHA256, path).read_bytes() == CONTENT
    assert download_file(f"{server}/absent", SHA256, path) == path
    path.write_bytes(b"edited")
    with refused(path, "wrong checksum"):
        download_file(f"{server}/whole", SHA256, path)


def test_checksum_may_be_md5_or_absent(server, tmp_path, refused):
    with refused("wrong checksum"):
        download_file(f"{server}/whole", "0" * 32, tmp_path / "a")
    with refused("cut short"):
        download_file(f"{server}/cut", None, tmp_path / "a")
    for name, checksum in (("a", hashlib.md5(CONTENT).hexdigest()), ("b", None)):
        assert download_file(f"{server}/whole", checksum, tmp_path / name).read_bytes() == CONTENT


@pytest.mark.parametrize(("name", "cause"), [("cut", "cut short"), ("absent", "404")])
def test_failed_download_leaves_no_file(server, tmp_path, refused, name, cause):
    with refused(f"{server}/{name}", cause, tmp_path / "file"):
        download_file(f"{server}/{name}", SHA256, tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_load_corpus_validates_name_and_direction(refused):
    forward, backward = load_corpus("toy"), load_corpus("toy", tgt_lang="en")
    assert (backward.src_lang, backward.test[0]) == ("de", forward.test[0][::-1])
    with refused("did you mean 'multi30k'"):
        load_corpus("multi30")
    with refused("--src-lang", "en, de"):
        load_corpus("toy", "fr")


def test_corpus_write_never_overwrites_other_text(tmp_path, refused):
    corpus = load_corpus("toy")
    corpus.write(tmp_path)
    assert read_lines(tmp_path / "test.de") == [german for _, german in corpus.test]
    with refused("holds other text"):
        (tmp_path / "valid.en").write_text("user data")
        corpus.write(tmp_path)
    assert (tmp_path / "valid.en").read_text() == "user data"


def test_corpus_write_keeps_symlinks(tmp_path, refused):
    corpus, link = load_corpus("toy"), tmp_path / "test.de"
    link.symlink_to("elsewhere")
    with refused(link):
        corpus.write(tmp_path)
    (tmp_path / "elsewhere").write_bytes("".join(f"{y}\n" for _, y in corpus.test).encode())
    corpus.write(tmp_path)
    assert link.is_symlink()


def test_multi30k_has_its_published_sizes(real_corpus):
    real_corpus("multi30k/task1/train.fr.gz")
    real_corpus("multi30k/task1-tok/train.lc.norm.tok.de")
    for corpus in (load_corpus("multi30k", "fr", "de"), tokenized := load_corpus("multi30k-tok")):
        assert list(map(len, (corpus.train, corpus.valid, corpus.test))) == [29_000, 1_014, 1_000]
    assert sum(len(german.split()) for _, german in tokenized.test) == 12_103


@pytest.mark.parametrize(("name", "size"), [("tatoeba-en-de", 169_197), ("tatoeba-en-ja", 62_487)])
def test_tatoeba_splits_do_not_leak(real_corpus, name, size):
    real_corpus(name)
    corpus = load_corpus(name)
    splits = corpus.train, corpus.valid, corpus.test
    assert sum(map(len, splits)) == size
    assert 1990 <= len(corpus.test) <= 2000
    for side in (0, 1):
        letters = [{"".join(filter(str.isalnum, p[side].lower())) for p in s} for s in splits]
        assert not any(a & b for a, b in combinations(letters, 2))
