"""The records in files of replies and in FastDeploy's store, checked and ready to append."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines import fastdeploy
from routelake.ingest.engines.choice import Choice, first_of, member
from routelake.ingest.engines.payload import reply_limit
from routelake.ingest.engines.request_body import with_prompts, with_request
from routelake.ingest.engines.streams import DONE, StreamJoiner
from routelake.ingest.files import fastdeploy_store
from routelake.ingest.files.json_records import read_records
from routelake.ingest.files.listing import Item
from routelake.ingest.files.text_chunks import DAMAGE, text_chunks
from routelake.ingest.prepared_append import PreparedAppend, Tags, prepare
from routelake.ingest.replies import ENGINES, prepare_all, read_choices, rollout_of
from routelake.ingest.wrong_rows.row_checker import checker_of
from routelake.lake.run import Run

# The backslashes are those of a reply that is itself JSON text.
_HOST_CACHE = re.compile(r'cached_tokens_details\\?":\s{0,40}\{[^}]{0,200}"(?:host\\?": ?[1-9]|storage\\?": ?[0-9])')
_HOST_CACHE_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True)
class Options:
    engine: str | None = None  # None takes any
    tags: Tags = field(default_factory=Tags)  # a record's own take precedence
    id_prefix: str = ""
    only_last_turn: bool = False
    max_bytes: int | None = None
    host_cache: bool = False


@dataclass(frozen=True)
class Failure:
    path: str
    line: int | None
    cause: str

    def __str__(self) -> str:
        return f"{self.path}{'' if self.line is None else f':{self.line}'}: {self.cause}"


@dataclass(frozen=True)
class ReadyRecord:
    item: Item
    line: int | None
    appends: list[PreparedAppend]
    own_id: bool = False


class ItemReader:
    def __init__(self, run: Run, items: Sequence[Item], options: Options, on_bytes: Callable[[int], object]) -> None:
        self._run = run
        self._items = items
        self._options = options
        self._on_bytes = on_bytes
        self._looked_ahead = False

    def __iter__(self) -> Iterator[ReadyRecord | Failure]:
        # In a store directory the last turn comes last. Taken first, it spares us storing the others.
        for item in self._items[::-1] if self._options.only_last_turn else self._items:
            try:
                if item.tensors:
                    yield self._checked(item, None, None)
                    self._on_bytes(item.size)
                else:
                    with open(item.path, "rb") as file:
                        yield from self._json_file(item, file)
            except OSError as error:
                yield Failure(str(item.path), None, f"cannot read {error.filename or 'it'}: {error.strerror or error}")

    def _json_file(self, item: Item, file: io.BufferedReader) -> Iterator[ReadyRecord | Failure]:
        shape, options = self._run.shape, self._options
        limit = options.max_bytes or reply_limit(
            shape, ENGINES[options.engine].id_bytes(shape) if options.engine else 4
        )
        joiner, line, done, is_empty = StreamJoiner(), None, 0, True
        for record in read_records(file, limit):
            line, position = record.line, min(file.tell(), item.size) if item.size else 0  # a pipe has neither
            self._on_bytes(position - done)
            done, is_empty = position, is_empty and record.value == DONE
            if record.error:
                yield Failure(str(item.path), line, record.error)
            else:
                yield from (self._checked(item, line, value) for value in joiner.add(record.value, record.is_event))
            del record  # so that two large ones are not held at once
        yield from (self._checked(item, line, value) for value in joiner.end())
        if is_empty:
            yield Failure(str(item.path), None, "the file holds no replies")
        self._on_bytes(item.size - done)

    def _checked(self, item: Item, line: int | None, value: Any) -> ReadyRecord | Failure:
        try:
            record = self._from_tensors(item) if item.tensors else self._from_json(item, line, value)
            for each in record.appends if self._options.only_last_turn else ():
                rollout_of(each.request_id)
        except InputError as error:
            return Failure(str(item.path), line, str(error)[:1000])
        except MemoryError:
            return Failure(str(item.path), line, "there is not enough memory for this record")
        return record

    def _from_tensors(self, item: Item) -> ReadyRecord:
        run, options = self._run, self._options
        if options.engine not in (None, "fastdeploy"):
            raise InputError(f"this is in the format of fastdeploy, not {options.engine}")
        name, rows = fastdeploy_store.read_request(item.path, run.shape, options.max_bytes or reply_limit(run.shape))
        choice = Choice(
            request_id=name,
            payload=None,
            experts=rows,
            prompt_tokens=0,
            output_tokens=len(rows) + 1,
            group=fastdeploy.group_of(name),
        )
        return ReadyRecord(item, None, [prepare(run, options.id_prefix + name, choice, options.tags, phases=False)])

    def _from_json(self, item: Item, line: int | None, value: Any) -> ReadyRecord:
        """A record is a reply, or an object that holds one beside what its caller knows, as a batch's output does."""
        reply, tags, prompts, request = value, self._options.tags, None, None
        inner = first_of(member(value, "reply"), member(value, "response"))
        if (
            isinstance(inner, dict | list | str)
            and not value.get("error")
            and not {"choices", "meta_info", "outputs"} & set(value)
        ):
            reply, prompts = first_of(member(inner, "body"), inner), value.get("prompt_token_ids")
            request = value["request"] if isinstance(value.get("request"), dict) else None
            own = {each.name: _whole(value[each.name]) for each in fields(Tags) if value.get(each.name) is not None}
            if (request_id := first_of(own.get("request_id"), value.get("custom_id"))) is not None:
                own["request_id"] = validation.label("request_id", request_id)
            if "labels" in own:
                own["labels"] = {**(tags.labels or {}), **dict(validation.labels(own["labels"]))}
            tags = replace(tags, **own)
        choices = with_prompts(read_choices(reply, self._run.shape, self._options.engine), prompts)
        if any(choice.cache_hit and choice.cache_hit.stop for choice in choices):
            self._look_for_host_cache()
        appends = prepare_all(self._run, with_request(choices, request), tags, self._options.id_prefix)
        return ReadyRecord(item, line, appends, tags.request_id is not None)

    def _look_for_host_cache(self) -> None:
        """The reply that owns up to SGLang's host cache may come after those that it damaged."""
        watch = checker_of(self._run).host_cache
        if not (watch.in_use or self._looked_ahead):
            self._looked_ahead = True
            watch.in_use = any(map(_names_host_cache, self._items))


def _names_host_cache(item: Item) -> bool:
    if not item.tensors and item.size and item.path.is_file():  # a pipe can be read only once
        with suppress(*DAMAGE), open(item.path, "rb") as file:
            text = ""
            for chunk in text_chunks(file):
                if _HOST_CACHE.search(text := text[-_HOST_CACHE_CHARACTERS:] + chunk):
                    return True
    return False


def _whole(value: Any) -> Any:
    """pandas writes 3.0 for the integers of a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
