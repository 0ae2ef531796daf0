"""Routing for the sequences that a trainer holds, and what becomes of routing that is missing or late."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

import routelake
from routelake import validation
from routelake.errors import IncompleteError, NotFoundError, RouteLakeError
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.lake.shape import ModelShape
from routelake.train.data.outages import patience
from routelake.train.data.resizing import blank, resized
from routelake.train.integrations.job.metrics import Tally
from routelake.train.integrations.job.settings import Settings

logger = logging.getLogger("routelake.train")

_OR_GO_ON = "With missing='native' in routelake's settings, the model routes such tokens itself, and they are counted."


def locate(run: Run, keys: Sequence[str], settings: Settings, tally: Tally) -> list[Any]:
    """A plan for each key, once all have arrived. If the job goes on without some, those are None or incomplete."""
    with _waiting(settings, tally):
        return list(run.locate(keys, settings.timeout, missing_ok=settings.missing == "native"))
    return [None] * len(keys)


def fetch_fitted(
    plans: Sequence[Any],
    keys: Sequence[str],
    token_ids: Sequence[Any],
    shape: ModelShape,
    settings: Settings,
    tally: Tally,
) -> list[Routing]:
    """Each of the trainer's sequences with its routing. What is missing stops the job, or is not valid and counted."""
    found: Sequence[Routing | None] = [None] * len(keys)
    with _waiting(settings, tally):
        found = patience(settings.timeout)(lambda: routelake.fetch(plans, missing_ok=True))
    fitted, problems = [], []
    for routing, key, tokens in zip(found, keys, token_ids, strict=True):
        tokens = validation.array("token_ids", tokens, "iu").astype(np.int64)
        fitted.append(fit(routing or blank(key, shape), tokens))
        # No engine ran the last token of a whole request, or what the trainer put after it.
        needed = min(len(tokens), routing.num_tokens) if routing and routing.complete else len(tokens)
        if len(missing := np.flatnonzero(~fitted[-1].valid[: max(needed - 1, 0)])):
            problems.append(f"request {key!r} of run {settings.run!r} {_problem(routing, tokens, missing[0])}")
            tally.missing_requests += 1
            tally.missing_tokens += len(missing)
    if problems and settings.missing == "stop":
        raise IncompleteError(f"{problems[0]}. {_OR_GO_ON}")
    if problems:
        logger.warning("%d of %d requests lack routing, so the model routes: %s", len(problems), len(keys), problems[0])
    return fitted


def fit(routing: Routing, token_ids: Any) -> Routing:
    """The routing under a trainer's own tokens. It is not valid from the first that the engine did not run."""
    tokens = validation.array("token_ids", token_ids, "iu").astype(np.int64, copy=False)
    routing = resized(routing, len(tokens))
    same = ~np.logical_or.accumulate((routing.token_ids != tokens) & (routing.token_ids >= 0))
    return replace(
        routing, token_ids=tokens, valid=routing.valid & same, logprobs=np.where(same, routing.logprobs, np.nan)
    )


def _problem(routing: Routing | None, tokens: Any, position: int) -> str:
    if routing is None:
        return "cannot be read: it has not arrived, is gone, or has segments that disagree"
    if position < len(routing.token_ids) and (recorded := routing.token_ids[position]) not in (-1, tokens[position]):
        return f"was recorded with token {recorded} at position {position}, where the trainer has {tokens[position]}"
    return f"has no routing at position {position}" + ("" if routing.complete else ", and is not complete")


@contextmanager
def _waiting(settings: Settings, tally: Tally) -> Iterator[None]:
    """Times a call to the lake. If the job goes on without routing, the lake's failure ends only the block."""
    started = time.perf_counter()
    try:
        yield
    except RouteLakeError as error:
        if isinstance(error, ValueError):
            raise
        if settings.missing == "native":
            logger.warning("routing could not be read from run %r: %s", settings.run, error)
            return
        if isinstance(error, NotFoundError | IncompleteError):
            raise type(error)(f"{error}. {_OR_GO_ON}") from None
        raise
    finally:
        tally.wait_seconds += time.perf_counter() - started
