"""WMT16 English-Romanian: Europarl and SETimes; newsdev2016 and newstest2016."""

from common.archives import OPUS, WMT
from common.build import Benchmark, main
from common.layouts import AlignedFiles, expand_pattern, locate_wmt_test_set

TASK_URL = f"{WMT}/wmt16/translation-task"
BENCHMARK = Benchmark(
    "wmt16-en-ro",
    train=[
        AlignedFiles(
            f"{TASK_URL}/training-parallel-ep-v8.tgz",
            expand_pattern("training-parallel-ep-v8/europarl-v8.ro-en.{}", "en", "ro"),
        ),
        AlignedFiles(
            f"{OPUS}-SETIMES/v2/moses/en-ro.txt.zip", expand_pattern("SETIMES.en-ro.{}", "en", "ro")
        ),
    ],
    valid=[locate_wmt_test_set(f"{TASK_URL}/dev.tgz", "dev/newsdev2016-enro", "en", "ro")],
    test=[locate_wmt_test_set(f"{TASK_URL}/test.tgz", "test/newstest2016-enro", "en", "ro")],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))
