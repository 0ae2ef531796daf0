"""Riding out a store that is away for a while, as writers do."""

import logging
from collections.abc import Callable

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    retry_if_not_exception_type,
    stop_after_delay,
    wait_exponential,
)

from routelake.errors import StorageError
from routelake.lake.store.base import MissingObjectError

logger = logging.getLogger("routelake.train")


def patience(seconds: float, on_failure: Callable[[], None] = lambda: None) -> Retrying:
    """`patience(60)(read, ...)` calls `read(...)` until the store answers, and raises its error after a minute."""

    def before_sleep(state: RetryCallState) -> None:
        on_failure()
        if state.outcome and state.attempt_number % 30 == 1:
            logger.warning("waiting for the store: %s", state.outcome.exception())

    return Retrying(
        retry=retry_if_exception_type(StorageError) & retry_if_not_exception_type(MissingObjectError),
        wait=wait_exponential(multiplier=0.1, max=2),
        stop=stop_after_delay(seconds),
        before_sleep=before_sleep,
        reraise=True,
    )
