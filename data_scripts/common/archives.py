"""Downloading archives, and extracting their members.

A member is copied to a generated path, never to the path stored in the archive, which rules out
path traversal.
"""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import urlsplit

from nmt_core.data.downloads import download_file, get_download_directory
from nmt_core.errors import UserError
from nmt_core.files import hash_file, wrap_write_errors

WMT = "https://data.statmt.org"
OPUS = "https://object.pouta.csc.fi/OPUS"
EN_VI = "https://raw.githubusercontent.com/stefan-it/nmt-en-vi/93193ddf269449c98495e3455b2bb261b4851234/data"
IWSLT16 = "https://wit3.fbk.eu/2016-01/2016-01.tgz"  # a cache key; see MANUAL_DOWNLOADS

# Files with no known checksum are checked by their length and their CRC, and their SHA-256 is
# written to the report.
CHECKSUMS = {
    # MD5, from sacreBLEU 2.6
    "https://statmt.org/wmt13/test.tgz": "48eca5d02f637af44e85186847141f67",
    "https://statmt.org/wmt14/test-full.tgz": "a8cd784e006feb32ac6f3d9ec7eb389a",
    f"{WMT}/wmt16/translation-task/dev.tgz": "4a3dc2760bb077f4308cce96b06e6af6",
    f"{WMT}/wmt16/translation-task/test.tgz": "3d809cd0c2c86adb2c67034d15c4e446",
    f"{WMT}/wmt17/translation-task/dev.tgz": "9b1aa63c1cf49dccdd20b962fe313989",
    f"{WMT}/wmt17/translation-task/test.tgz": "86a1724c276004aa25455ae2a04cef26",
    f"{WMT}/wmt19/translation-task/test.tgz": "84de7162d158e28403103b01aeefc39a",
    f"{WMT}/wmt20/translation-task/dev.tgz": "037f2b37aab74febbb1b2307dc2afb54",
    f"{WMT}/wmt20/translation-task/test.tgz": "3b1f777cfd2fb15ccf66e9bfdb2b1699",
    # MD5, from torchtext
    IWSLT16: "c393ed3fc2a1b0f004b3331043f615ae",
    # SHA-256, of the files at that commit
    f"{EN_VI}/dev-2012-en-vi.tgz": (
        "04a0b7ce677cea8ad9dac65bca9492db8183dcfefa458f820597dc46d7486dad"
    ),
    f"{EN_VI}/test-2013-en-vi.tgz": (
        "0bbf7cc1ddc4bed68946b005edf9471478445e7994586a277ad4a4b0bb24caa4"
    ),
}
# The download pages of files that have no direct URL.
MANUAL_DOWNLOADS = {IWSLT16: "https://wit3.fbk.eu/2016-01"}
CORRUPTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass
class ArchiveCache:
    """Downloads archives once, and extracts their members into `temporary_directory`."""

    temporary_directory: Path
    mirror: str | None = None  # serves each file at MIRROR/host/path
    sha256_by_url: dict[str, str] = field(default_factory=dict)

    def fetch_archive(self, url: str) -> Path:
        """Return the local path of `url`, which is downloaded and verified on first use."""
        url_parts = urlsplit(url)
        name = url_parts.netloc + url_parts.path
        path = get_download_directory() / "archives" / name
        if url not in self.sha256_by_url:
            if url in MANUAL_DOWNLOADS and not self.mirror and not path.exists():
                raise UserError(
                    f"download {path.name} manually from {MANUAL_DOWNLOADS[url]} to {path}"
                )
            download_url = f"{self.mirror.rstrip('/')}/{name}" if self.mirror else url
            download_file(download_url, CHECKSUMS.get(url), path)
            self.sha256_by_url[url] = hash_file(path)
        return path

    def extract_member(self, url: str, member: str = "", suffix: str = "") -> Path:
        """Return a copy of `member` of the archive at `url`, with `suffix` appended to its name.

        An empty `member` is the download itself, and "a.tgz//b" is b in the nested archive a.tgz.
        """
        archive = path = self.fetch_archive(url)
        for name in filter(None, member.split("//")):
            with wrap_write_errors(self.temporary_directory):
                output_path = Path(mkdtemp(dir=self.temporary_directory), Path(name).name + suffix)
            try:
                _copy_member(path, name, output_path)
            except CORRUPTION_ERRORS as error:
                raise UserError(f"{archive} is corrupt; delete it and try again") from error
            except OSError as error:
                raise UserError(f"cannot copy {name} from {archive}: {error}") from error
            except KeyError:
                raise UserError(f"{archive} has no member {name}") from None
            path = output_path
        return path

    def delete_extracted_files(self) -> None:
        """Delete the copies that `extract_member` has made."""
        for directory in self.temporary_directory.glob("tmp*"):
            shutil.rmtree(directory)


def _copy_member(archive: Path, name: str, output_path: Path) -> None:
    """Copy the regular file `name` from `archive` to `output_path`, or raise `KeyError`."""
    with output_path.open("wb") as output:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file, zip_file.open(name) as source:
                shutil.copyfileobj(source, output)
            return
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and member.name.removeprefix("./") == name:  # never a link
                    shutil.copyfileobj(tar.extractfile(member), output)  # type: ignore[arg-type]
                    while tar.fileobj.read(2**20):
                        pass  # gzip verifies its CRC only at the end of the stream
                    return
    raise KeyError(name)
