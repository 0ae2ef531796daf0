"""A request's key and tags, on their way from SGLang's front end to its scheduler.

They travel as JSON text in the custom parameters, which take no nested objects. "null" means: do not store it.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from routelake.capture.engines.serving.tags import Tags
from routelake.errors import InputError

FIELD = "routelake"
UNRECORDED = "null"


def read_tags(given: Any) -> Tags | None:
    """From a JSON object, or from its text."""
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except ValueError:
            raise InputError(f"a request's 'routelake' must be a JSON object, not {given!r}") from None
    return None if given is None else Tags.read(given)


def tags_in(sampling_params: Any) -> Tags | None:
    custom = sampling_params.get("custom_params") if isinstance(sampling_params, Mapping) else None
    return read_tags(custom.get(FIELD)) if isinstance(custom, Mapping) else None


def take_from_body(body: Any) -> Tags | None:
    """Remove an HTTP body's own tags. Those among its custom parameters are only checked, before a stream begins."""
    if not isinstance(body, dict):
        return None
    nested = body.get("sampling_params")
    for each in (body, *(nested if isinstance(nested, list) else [nested])):
        tags_in(each)
    return read_tags(body.pop(FIELD, None))


def as_text(tags: Tags) -> str:
    return json.dumps(tags.request_fields() | {"request_id": tags.request_id})


def start_in(text: str) -> int:
    return int((json.loads(text) or {}).get("start", 0))


def tags_at_scheduler(custom_params: Any, only_tagged: bool) -> Tags | None:
    """None for a request that is not to be stored."""
    if custom_params and FIELD in custom_params:
        return read_tags(custom_params[FIELD])
    return None if only_tagged else Tags()


class Keys:
    """Names the choices of one call, which has `samples` of them for each prompt. A prompt without tags is left out.

    Prompts that share an id number their choices together. With `one_reply`, as on the OpenAI routes, those without a
    `request_id` share the engine's id of the first choice.
    """

    def __init__(self, tags: Sequence[Tags | None], samples: int, one_reply: bool) -> None:
        self._tags, self._samples = tags, samples
        self._families = [(each and each.request_id) or (-1 if one_reply else at) for at, each in enumerate(tags)]
        self._sizes = Counter(self._families)
        self._members: dict[str | int, list[str]] = {}
        self._cached: set[int] = set()

    def next(self, prompt: int, engine_id: str) -> str:
        """The text for the next request that SGLang makes of this prompt."""
        if self._samples > 1 and prompt not in self._cached:  # the first only puts the prompt in the prefix cache
            self._cached.add(prompt)
            return UNRECORDED
        family, tags = self._families[prompt], self._tags[prompt]
        members = self._members.setdefault(family, [])
        members.append(engine_id)
        choice = len(members) - 1 if self._sizes[family] * self._samples > 1 else None
        return UNRECORDED if tags is None else as_text(tags.named(members[0], choice))
