"""Storing files of replies and FastDeploy's store. The function, its arguments and its report all survive a pickle."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

from routelake.ingest.engines.fastdeploy import Rollout
from routelake.ingest.files.listing import Item
from routelake.ingest.files.read_items import Failure, ItemReader, Options, ReadyRecord
from routelake.ingest.files.repeats import Repeats, Verdict
from routelake.ingest.prepared_append import PreparedAppend
from routelake.ingest.replies import rollout_of
from routelake.ingest.wrong_rows.causes import Cause
from routelake.ingest.wrong_rows.row_checker import checker_of
from routelake.lake.internal import snapshot_of
from routelake.lake.run import Run
from routelake.lake.write.writer import Writer

__all__ = ["Options", "Report", "ingest_items"]

MAX_FAILURES = 1000  # that a report lists; it counts them all
_COMPARE_BYTES = 16 << 20  # of records that wait for one read of what the run holds under their ids
_HELD_BYTES = 64 << 20  # by the writer: a batch that is on its way, and one that fills
_CONFLICT_BATCH = 64  # requests whose token ids are read at once


@dataclass(frozen=True)
class Report:
    """Reports add up with `+`."""

    stored: int = 0  # sequences: a reply has one for each choice
    tokens: int = 0
    repeated: int = 0  # sequences that the run had already
    superseded: int = 0  # earlier turns left out or deleted for `only_last_turn`
    late_starts: int = 0  # sequences stored whose rows begin after position 0, with no id of the caller's to join them
    unchecked_turns: int = 0  # sequences stored as one of several turns, without token ids
    missing_rows: Counter[Cause] = field(default_factory=Counter)
    failed: int = 0  # records
    failures: tuple[Failure, ...] = ()

    def __add__(self, other: "Report") -> "Report":
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        return Report(**sums | {"failures": sums["failures"][:MAX_FAILURES]})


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
        for record in ItemReader(run, items, options, on_bytes):
            job.take(record)
        job.settle()
    job.report_conflicts()
    return job.report + Report(superseded=job.delete_earlier_turns())


class _Job:
    def __init__(self, writer: Writer, options: Options, on_failure: Callable[[Failure], object]) -> None:
        self._writer = writer
        self._only_last_turn = options.only_last_turn
        self._on_failure = on_failure
        snapshot = snapshot_of(writer.run)
        reasons = snapshot.merged.segments["missing_reason"].drop_null().unique().to_pylist()
        if options.host_cache or any(Cause.HOST_CACHE in reason for reason in reasons):
            checker_of(writer.run).host_cache.in_use = True
        self._repeats = Repeats(snapshot)
        self._waiting: list[ReadyRecord] = []
        self._waiting_bytes = 0
        self._last_turns = _last_turns(self._repeats.request_ids() if options.only_last_turn else [])
        self._conversations: set[tuple[str, ...]] = set()  # those in the input
        self._joined: dict[str, tuple[Item, int | None]] = {}  # where each request with several turns was last seen
        self.report = Report()

    def take(self, record: ReadyRecord | Failure) -> None:
        if isinstance(record, Failure):
            self._fail(record)
            return
        self._waiting.append(record)
        self._waiting_bytes += sum(append.segment.nbytes for append in record.appends)
        if self._waiting_bytes > _COMPARE_BYTES or not any(map(self._repeats.is_stored, self._waiting[0].appends)):
            self.settle()

    def settle(self) -> None:
        records, self._waiting, self._waiting_bytes = self._waiting, [], 0
        stored = iter(self._repeats.read([append for record in records for append in record.appends]))
        for record in records:
            verdicts = [
                self._repeats.judge(append, next(stored), record.own_id or append.token_ids is not None)
                for append in record.appends
            ]
            if Verdict.CLASH in verdicts:
                taken = record.appends[verdicts.index(Verdict.CLASH)].request_id
                cause = f"the run has other tokens or routing under the id {taken!r}; --id-prefix keeps the two apart"
                self._fail(Failure(str(record.item.path), record.line, cause))
                continue
            for append, verdict in zip(record.appends, verdicts, strict=True):
                if self._repeats.has_other_turns(append):
                    self._joined[append.request_id] = record.item, record.line
                self.report += self._store(append, verdict, record.own_id)

    def report_conflicts(self) -> None:
        """Only the lake can tell whether turns fit together, once it has them all."""
        if not self._joined:
            return
        snapshot, joined = snapshot_of(self._writer.run), sorted(self._joined)
        for first in range(0, len(joined), _CONFLICT_BATCH):
            for request_id in sorted(snapshot.conflicts(joined[first : first + _CONFLICT_BATCH])):
                item, line = self._joined[request_id]
                cause = f"the turns of {request_id!r} disagree on their tokens, so the request is stored as a conflict"
                self._fail(Failure(str(item.path), line, cause))

    def delete_earlier_turns(self) -> int:
        """Goes by what is committed now, so it also holds where several workers share one input."""
        if not self._conversations:
            return 0
        request_ids = self._writer.run.request_ids()
        last = _last_turns(request_ids)
        earlier = [
            request_id
            for request_id in request_ids
            if (rollout := Rollout.parse(request_id))
            and rollout.conversation in self._conversations
            and rollout.turn < last[rollout.conversation]
        ]
        return self._writer.run.delete(earlier) if earlier else 0  # even an empty delete leaves a record

    def _store(self, append: PreparedAppend, verdict: Verdict, own_id: bool) -> Report:
        if self._only_last_turn:
            rollout = rollout_of(append.request_id)
            self._conversations.add(rollout.conversation)
            if rollout.turn < self._last_turns.get(rollout.conversation, 0):
                return Report(superseded=1)
            self._last_turns[rollout.conversation] = rollout.turn
        if verdict is Verdict.REPEAT:
            return Report(repeated=1)
        held = self._writer.stats
        if held.memory_bytes + held.spool_bytes > _HELD_BYTES:
            self._writer.flush()  # a full writer would wait for ever on a store that is down; this raises
        append.append_to(self._writer)
        self._repeats.add(append)
        info = append.segment.info
        return Report(
            stored=1,
            tokens=info.stop - info.start,
            late_starts=int(info.start > 0 and not own_id),
            unchecked_turns=int(append.is_unchecked_turn),
            missing_rows=Counter(append.missing),
        )

    def _fail(self, failure: Failure) -> None:
        self.report += Report(failed=1, failures=(failure,))
        self._on_failure(failure)


def _last_turns(request_ids: Sequence[str]) -> dict[tuple[str, ...], int]:
    rollouts = sorted(filter(None, map(Rollout.parse, request_ids)), key=lambda rollout: rollout.turn)
    return {rollout.conversation: rollout.turn for rollout in rollouts}
