"""Progress and notices for long work, as log records. The command line shows them."""

import logging
import time

log = logging.getLogger("mantlet")

_SECONDS_BETWEEN_REPORTS = 5.0


class Progress:
    """Logs the share done every few seconds, so that quick work stays silent."""

    def __init__(self, task: str, total: float) -> None:
        self._task, self._total, self._done = task, total, 0.0
        self._started = self._reported = time.monotonic()

    def advance(self, amount: float = 1, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = now
            percent = 100 * min(self._done / self._total, 1)
            log.info("%s: %.0f%% after %.0f s %s", self._task, percent, now - self._started, note)
