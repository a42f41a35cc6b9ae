import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from nmt_core.data import downloads
from nmt_core.data.downloads import download_file

CONTENT = random.Random(0).randbytes(1000)


@pytest.fixture
def server(monkeypatch):
    """A local server. Each request takes one of `faults`: an HTTP status, or a function."""
    state = SimpleNamespace(content=CONTENT, etag='"1"', faults=[], offsets=[], delays=[])
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=state.delays.append))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = state.faults.pop(0) if state.faults else lambda body: body
            is_range = state.etag and self.headers["If-Range"] == state.etag
            offset = int(self.headers["Range"][len("bytes=") : -1]) if is_range else 0
            state.offsets.append(offset)
            if isinstance(fault, int):
                return self.send_error(fault)
            self.send_response(206 if is_range else 200)
            self.send_header("Content-Length", len(state.content) - offset)
            if state.etag:
                self.send_header("ETag", state.etag)
            self.end_headers()
            self.wfile.write(fault(state.content[offset:]))

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/file"
        yield state
        http.shutdown()


def cut_after_100_bytes(body):
    return body[:100]


def test_download_resumes_for_as_long_as_it_makes_progress(server, tmp_path):
    server.faults = [503, *[cut_after_100_bytes] * 7]
    assert download_file(server.url, None, tmp_path / "file").read_bytes() == CONTENT
    assert server.offsets == [0, 0, 100, 200, 300, 400, 500, 600, 700]
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_download_restarts_if_the_server_has_no_ranges(server, tmp_path):
    server.etag, server.faults = None, [cut_after_100_bytes]
    assert download_file(server.url, None, tmp_path / "file").read_bytes() == CONTENT
    assert server.offsets == [0, 0]


def test_download_does_not_join_two_versions_of_a_file(server, tmp_path):
    def cut_and_change(body):
        server.content, server.etag = b"new", '"2"'
        return body[:100]

    server.faults = [cut_and_change]
    assert download_file(server.url, None, tmp_path / "file").read_bytes() == b"new"


@pytest.mark.parametrize(("status", "request_count"), [(404, 1), (429, 5), (503, 5)])
def test_download_retries_are_bounded(server, tmp_path, refused, status, request_count):
    server.faults = [status] * 100
    with refused(server.url, status):
        download_file(server.url, None, tmp_path / "file")
    assert len(server.offsets) == request_count
    assert not list(tmp_path.iterdir())


def test_concurrent_downloads_make_one_request(server, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        paths = list(
            pool.map(lambda _: download_file(server.url, None, tmp_path / "file"), range(3))
        )
    assert [path.read_bytes() for path in paths] == [CONTENT] * 3
    assert server.offsets == [0]


def test_copy_created_during_the_download_is_kept(server, tmp_path, file, refused):
    def create_copy(body):
        file("file", "user data")
        return body

    server.faults = [create_copy]
    with refused(tmp_path / "file", "exists"):
        download_file(server.url, None, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "user data"
