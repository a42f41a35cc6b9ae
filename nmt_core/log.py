"""The library's logger, which writes to standard error without disturbing a progress bar."""

import logging
import sys


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Write `record` above any active tqdm progress bar."""
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("nmt_core")
log.addHandler(_TqdmHandler())
log.setLevel(logging.INFO)
log.propagate = False
