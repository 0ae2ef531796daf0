"""Storing files of replies and FastDeploy's store. The function, its arguments and its report all survive a pickle."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from routelake import validation
from routelake.errors import InputError
from routelake.ingest.engines import fastdeploy
from routelake.ingest.engines.choice import Choice, first_of, member
from routelake.ingest.engines.fastdeploy import Rollout
from routelake.ingest.engines.payload import reply_limit
from routelake.ingest.files import fastdeploy_store
from routelake.ingest.files.duplicates import Repeats, Verdict
from routelake.ingest.files.json_records import read_records
from routelake.ingest.files.listing import Item
from routelake.ingest.prepared_append import Tags, Turn, prepare
from routelake.ingest.replies import ENGINES, prepare_all, read_choices, rollout_of, with_prompts
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run
from routelake.lake.write.writer import Writer

MAX_FAILURES = 1000  # that a report lists; it counts them all
_COMPARE_BYTES = 16 << 20  # of records that wait for one read of what the run holds under their ids
_HELD_BYTES = 64 << 20  # by the writer: a batch that is on its way, and one that fills


@dataclass(frozen=True, kw_only=True)
class Options:
    engine: str | None = None  # None takes any
    tags: Tags = field(default_factory=Tags)  # a record's own take precedence
    id_prefix: str = ""
    only_last_turn: bool = False
    max_bytes: int | None = None


@dataclass(frozen=True)
class Failure:
    path: str
    line: int | None
    cause: str

    def __str__(self) -> str:
        return f"{self.path}{'' if self.line is None else f':{self.line}'}: {self.cause}"


@dataclass(frozen=True)
class Report:
    """Reports add up with `+`."""

    stored: int = 0  # sequences: a reply has one for each choice
    tokens: int = 0
    repeated: int = 0  # sequences that the run had already
    superseded: int = 0  # earlier turns left out or deleted for `only_last_turn`
    late_starts: int = 0  # sequences stored whose rows begin after position 0, with no id of the caller's to join them
    failed: int = 0  # records
    failures: tuple[Failure, ...] = ()

    def __add__(self, other: "Report") -> "Report":
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        return Report(**sums | {"failures": sums["failures"][:MAX_FAILURES]})


@dataclass(frozen=True)
class _Record:
    item: Item
    line: int | None
    turns: list[Turn]
    own_id: bool = False


def ingest_items(
    run: Run,
    items: Sequence[Item],
    options: Options,
    on_bytes: Callable[[int], object] = lambda size: None,
    on_failure: Callable[[Failure], object] = lambda failure: None,
) -> Report:
    """Store what is good and new in these items, and commit it. A bad record is reported; a failing store raises."""
    with run.writer(source="ingest", max_bytes=sys.maxsize) as writer:
        writer.flush()  # what an earlier attempt left in the spool counts as stored
        job = _Job(writer, options, on_failure)
        # In a store directory the last turn comes last. Taken first, it spares us storing the others.
        for item in items[::-1] if options.only_last_turn else items:
            for record in _read(run, item, options, on_bytes):
                job.take(record)
        job.settle()
    job.report_conflicts()
    return job.report + Report(superseded=job.delete_earlier_turns())


class _Job:
    def __init__(self, writer: Writer, options: Options, on_failure: Callable[[Failure], object]) -> None:
        self._writer = writer
        self._only_last_turn = options.only_last_turn
        self._on_failure = on_failure
        self._repeats = Repeats(snapshot_of(writer.run))
        self._waiting: list[_Record] = []
        self._waiting_bytes = 0
        self._last_turns = _last_turns(self._repeats.request_ids() if options.only_last_turn else [])
        self._conversations: set[tuple[str, ...]] = set()  # those in the input
        self._joined: dict[str, tuple[Item, int | None]] = {}  # where each request with several turns was last seen
        self.report = Report()

    def take(self, record: _Record | Failure) -> None:
        if isinstance(record, Failure):
            self._fail(record)
            return
        self._waiting.append(record)
        self._waiting_bytes += sum(turn.segment.nbytes for turn in record.turns)
        if self._waiting_bytes > _COMPARE_BYTES or not any(map(self._repeats.is_stored, self._waiting[0].turns)):
            self.settle()

    def settle(self) -> None:
        records, self._waiting, self._waiting_bytes = self._waiting, [], 0
        stored = iter(self._repeats.read([turn for record in records for turn in record.turns]))
        for record in records:
            verdicts = [
                self._repeats.judge(turn, next(stored), record.own_id or turn.token_ids is not None)
                for turn in record.turns
            ]
            if Verdict.CLASH in verdicts:
                taken = record.turns[verdicts.index(Verdict.CLASH)].request_id
                cause = f"the run has other tokens or routing under the id {taken!r}; --id-prefix keeps the two apart"
                self._fail(Failure(str(record.item.path), record.line, cause))
                continue
            for turn, verdict in zip(record.turns, verdicts, strict=True):
                if self._repeats.has_other_turns(turn):
                    self._joined[turn.request_id] = record.item, record.line
                self.report += self._store(turn, verdict, record.own_id)

    def report_conflicts(self) -> None:
        """Only the lake can tell whether turns fit together, once it has them all."""
        for request_id in sorted(snapshot_of(self._writer.run).conflicts(self._joined) if self._joined else ()):
            item, line = self._joined[request_id]
            cause = f"the turns of {request_id!r} disagree on their tokens, so the request is stored as a conflict"
            self._fail(Failure(str(item.path), line, cause))

    def delete_earlier_turns(self) -> int:
        """Goes by what is committed now, so it also holds where several workers share one input."""
        if not self._conversations:
            return 0
        request_ids = self._writer.run.request_ids()
        last = _last_turns(request_ids)
        return self._writer.run.delete(
            request_id
            for request_id in request_ids
            if (rollout := Rollout.parse(request_id))
            and rollout.conversation in self._conversations
            and rollout.turn < last[rollout.conversation]
        )

    def _store(self, turn: Turn, verdict: Verdict, own_id: bool) -> Report:
        if self._only_last_turn:
            rollout = rollout_of(turn.request_id)
            self._conversations.add(rollout.conversation)
            if rollout.turn < self._last_turns.get(rollout.conversation, 0):
                return Report(superseded=1)
            self._last_turns[rollout.conversation] = rollout.turn
        if verdict is Verdict.REPEAT:
            return Report(repeated=1)
        held = self._writer.stats
        if held.memory_bytes + held.spool_bytes > _HELD_BYTES:
            self._writer.flush()  # a full writer would wait for ever on a store that is down; this raises
        turn.append_to(self._writer)
        self._repeats.add(turn)
        info = turn.segment.info
        return Report(stored=1, tokens=info.stop - info.start, late_starts=int(info.start > 0 and not own_id))

    def _fail(self, failure: Failure) -> None:
        self.report += Report(failed=1, failures=(failure,))
        self._on_failure(failure)


def _last_turns(request_ids: Sequence[str]) -> dict[tuple[str, ...], int]:
    rollouts = sorted(filter(None, map(Rollout.parse, request_ids)), key=lambda rollout: rollout.turn)
    return {rollout.conversation: rollout.turn for rollout in rollouts}


def _read(run: Run, item: Item, options: Options, on_bytes: Callable[[int], object]) -> Iterator[_Record | Failure]:
    def checked(line: int | None, make: Callable[..., _Record], *arguments: Any) -> _Record | Failure:
        try:
            record = make(run, item, options, *arguments)
            for turn in record.turns if options.only_last_turn else ():
                rollout_of(turn.request_id)
        except InputError as error:
            return Failure(str(item.path), line, str(error)[:1000])
        return record

    done, empty = 0, not item.tensors
    try:
        if item.tensors:
            yield checked(None, _from_tensors)
        else:
            id_bytes = ENGINES[options.engine].id_bytes(run.shape) if options.engine else 4
            with open(item.path, "rb") as file:
                for record in read_records(file, options.max_bytes or reply_limit(run.shape, id_bytes)):
                    empty, position = False, _position(file, item)
                    on_bytes(position - done)
                    done = position
                    if record.error:
                        yield Failure(str(item.path), record.line, record.error)
                    else:
                        yield checked(record.line, _from_json, record.line, record.value)
        if empty:
            yield Failure(str(item.path), None, "the file holds no replies")
    except OSError as error:
        yield Failure(str(item.path), None, f"cannot read {error.filename or 'it'}: {error.strerror or error}")
    on_bytes(item.size - done)


def _position(file: io.BufferedReader, item: Item) -> int:
    return min(file.tell(), item.size) if item.size else 0  # a pipe has neither


def _from_tensors(run: Run, item: Item, options: Options) -> _Record:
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
    return _Record(item, None, [prepare(run, options.id_prefix + name, choice, options.tags, phases=False)])


def _from_json(run: Run, item: Item, options: Options, line: int, value: Mapping[str, Any]) -> _Record:
    """A record is a reply, or an object that holds one beside what the caller knows of it, as a batch's output does."""
    reply, tags, prompts = value, options.tags, None
    inner = first_of(value.get("reply"), value.get("response"))
    if (
        isinstance(inner, dict | list)
        and not value.get("error")
        and not {"choices", "meta_info", "outputs"} & set(value)
    ):
        reply, prompts = first_of(member(inner, "body"), inner), value.get("prompt_token_ids")
        own = {each.name: _whole(value[each.name]) for each in fields(Tags) if value.get(each.name) is not None}
        if (request_id := first_of(own.get("request_id"), value.get("custom_id"))) is not None:
            own["request_id"] = validation.label("request_id", request_id)
        if "labels" in own:
            own["labels"] = {**(tags.labels or {}), **dict(validation.labels(own["labels"]))}
        tags = replace(tags, **own)
    choices = with_prompts(read_choices(reply, run.shape, options.engine), prompts)
    return _Record(item, line, prepare_all(run, choices, tags, options.id_prefix), tags.request_id is not None)


def _whole(value: Any) -> Any:
    """pandas writes 3.0 for the integers of a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
