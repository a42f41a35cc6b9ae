"""WMT17 Chinese-English: News Commentary and the UN corpus; newsdev2017 and newstest2017.

The task's CWMT corpora need a registration, and are left out.
"""

from common.archives import OPUS, WMT
from common.build import Benchmark, main
from common.layouts import AlignedFiles, expand_pattern, locate_wmt_test_set

TASK_URL = f"{WMT}/wmt17/translation-task"
BENCHMARK = Benchmark(
    "wmt17-zh-en",
    train=[
        AlignedFiles(
            f"{TASK_URL}/training-parallel-nc-v12.tgz",
            expand_pattern("training/news-commentary-v12.zh-en.{}", "zh", "en"),
        ),
        AlignedFiles(
            f"{OPUS}-UNPC/v1.0/moses/en-zh.txt.zip", expand_pattern("UNPC.en-zh.{}", "zh", "en")
        ),
    ],
    valid=[locate_wmt_test_set(f"{TASK_URL}/dev.tgz", "dev/newsdev2017-zhen", "zh", "en")],
    test=[locate_wmt_test_set(f"{TASK_URL}/test.tgz", "test/newstest2017-zhen", "zh", "en")],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))
