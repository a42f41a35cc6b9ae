"""WMT17 English-Turkish: SETimes; newstest2016 and 2017."""

from common.archives import OPUS, WMT
from common.build import Benchmark, main
from common.layouts import AlignedFiles, expand_pattern, locate_wmt_test_set

BENCHMARK = Benchmark(
    "wmt17-en-tr",
    train=[
        AlignedFiles(
            f"{OPUS}-SETIMES/v2/moses/en-tr.txt.zip", expand_pattern("SETIMES.en-tr.{}", "en", "tr")
        )
    ],
    valid=[
        locate_wmt_test_set(
            f"{WMT}/wmt16/translation-task/test.tgz", "test/newstest2016-entr", "en", "tr"
        )
    ],
    test=[
        locate_wmt_test_set(
            f"{WMT}/wmt17/translation-task/test.tgz", "test/newstest2017-entr", "en", "tr"
        )
    ],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))
