"""WMT20 English-German: the task's seven parallel corpora and News Crawl; newstest2019 and 2020."""

from common.archives import WMT
from common.build import Benchmark, main
from common.layouts import AlignedFiles, TsvFile, XliffFile, expand_pattern, locate_wmt_test_set

TASK_URL = f"{WMT}/wmt20/translation-task"
WMT19_URL = f"{WMT}/wmt19/translation-task"
BENCHMARK = Benchmark(
    "wmt20-en-de",
    train=[
        TsvFile("https://www.statmt.org/europarl/v10/training/europarl-v10.de-en.tsv.gz", (1, 0)),
        TsvFile(f"{WMT}/news-commentary/v15/training/news-commentary-v15.de-en.tsv.gz", (1, 0)),
        XliffFile(f"{TASK_URL}/rapid/RAPID_2019.de-en.xlf.gz", ("en", "de")),
        TsvFile(f"{WMT}/wikititles/v2/wikititles-v2.de-en.tsv.gz", (1, 0)),
        TsvFile(f"{TASK_URL}/WikiMatrix/WikiMatrix.v1.de-en.langid.tsv.gz", (2, 1)),
        AlignedFiles(
            "https://statmt.org/wmt13/training-parallel-commoncrawl.tgz",
            expand_pattern("commoncrawl.de-en.{}", "en", "de"),
        ),
        TsvFile(
            "https://s3.amazonaws.com/web-language-models/paracrawl/release5.1/en-de.txt.gz", (0, 1)
        ),
    ],
    valid=[locate_wmt_test_set(f"{WMT19_URL}/test.tgz", "sgm/newstest2019-ende", "en", "de")],
    test=[locate_wmt_test_set(f"{TASK_URL}/test.tgz", "sgm/newstest2020-ende", "en", "de")],
    also_held_out=[
        locate_wmt_test_set(f"{WMT19_URL}/test.tgz", "sgm/newstest2019-deen", "de", "en"),
        locate_wmt_test_set(f"{TASK_URL}/test.tgz", "sgm/newstest2020-deen", "de", "en"),
    ],
    news_crawl=[2019],
)

if __name__ == "__main__":
    raise SystemExit(main(BENCHMARK, __doc__))
