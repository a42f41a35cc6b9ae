"""WMT14 English-German: Europarl, Common Crawl and News Commentary; newstest2013 and 2014."""

from common.build import Benchmark, main
from common.layouts import AlignedFiles, SgmlFiles, expand_pattern, locate_wmt_test_set

BASE_URL = "https://statmt.org"
BENCHMARK = Benchmark(
    "wmt14-en-de",
    train=[
        AlignedFiles(f"{BASE_URL}/{archive}", expand_pattern(members, "en", "de"))
        for archive, members in (
            ("wmt13/training-parallel-europarl-v7.tgz", "training/europarl-v7.de-en.{}"),
            ("wmt13/training-parallel-commoncrawl.tgz", "commoncrawl.de-en.{}"),
            ("wmt14/training-parallel-nc-v9.tgz", "training/news-commentary-v9.de-en.{}"),
        )
    ],
    valid=[
        SgmlFiles(
            f"{BASE_URL}/wmt13/test.tgz", expand_pattern("test/newstest2013-src.{}.sgm", "en", "de")
        )
    ],
    test=[
        locate_wmt_test_set(
            f"{BASE_URL}/wmt14/test-full.tgz", "test-full/newstest2014-deen", "en", "de"
        )
    ],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))
