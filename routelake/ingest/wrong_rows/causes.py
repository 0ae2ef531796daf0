"""Why a reply's rows are stored as missing."""

from enum import StrEnum


class Cause(StrEnum):
    """The value is the segment's `missing_reason`."""

    ABORTED = "aborted"
    BLANK = "the engine sent blank rows"
    STUCK = "the capture was stuck on one row"
    HOST_CACHE = "SGLang's host cache"
    RETRACTED = "recomputed under new weights after a retraction"
    OVERSHOOT = "speculative decoding may have shifted the rows"
    NOT_SENT = "the history changed before the start offset"

    def explain(self, num_rows: int) -> str:
        return f"{num_rows:,} rows were stored as missing ({self}): {_EXPLANATIONS[self]}"


_EXPLANATIONS = {
    Cause.ABORTED: "the engine sent no routing for the request",
    Cause.BLANK: (
        "they hold only zeros or -1, so this server did not run those tokens. "
        "If prefill and decode are disaggregated, store both servers' replies under one request id"
    ),
    Cause.STUCK: "different tokens have the same experts in every layer, as when a CUDA graph reads a stale buffer",
    Cause.HOST_CACHE: (
        "a prefix that comes back from host memory has another request's routing, and so has every later hit on it. "
        "Cached rows are now kept only where an earlier reply vouches for them. Set the host cache option, so that "
        "this holds from the first reply and in every process, or use the SGLang plugin"
    ),
    Cause.RETRACTED: "SGLang no longer has the routing that sampled those tokens. The SGLang plugin keeps it",
    Cause.NOT_SENT: "neither the parent nor the reply has them. With `branch`, ask the engine for all rows",
    Cause.OVERSHOOT: (
        "SGLang may have left the rows of draft tokens past the stop, and the reply does not say where its rows start. "
        "Pass the request's body as `request`"
    ),
}
