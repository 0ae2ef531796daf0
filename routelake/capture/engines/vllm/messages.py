"""What passes between the plugin's parts, which may be in different processes."""

from typing import Any, NamedTuple

# Members of a request's `extra_args`.
TAGS = "routelake"  # the caller's
ROUTE = "routelake_route"  # how the HTTP route that took it names its requests
START = "routelake_start"  # set on those that are recorded: the first position to store

# Methods that we add to the engine core and to its workers.
DELIVER = "routelake_deliver"
CONTROL = "routelake_control"

# The attribute of a `SchedulerOutput` that carries the events.
EVENTS = "routelake_events"

Event = tuple[str, tuple[Any, ...]]  # a method of the recorder, and its arguments


class Delivery(NamedTuple):
    """A request as its caller got it."""

    handle: str  # the engine's own id
    key: str
    num_output_tokens: int
    fields: dict[str, Any]  # of `capture.Request`
    logprobs: bytes | None  # float32, one for each output token
