"""The object keys of a lake. Users' text enters a key only through `_escape`.

Every file's name begins with its run's uid, so a run that is deleted and created again shares none with its namesake.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote, unquote

RUNS = "runs/"
DATA_AREAS = ("tokens", "expert_load", "checkpoints")
BOOKKEEPING = "bookkeeping"  # small files for writers and upkeep, which no reader needs
SEALS, REVISIONS, DELETES, SKIPPED = "seals", "revisions", "deletes", "skipped"
PARTS, UPKEEP = "parts", "upkeep"
ANY_SEQUENCE = 10**10 - 1  # in the marker of a writer whose folder readers have to list

_MAX_ESCAPED = 200  # with "request=" in front, within the 255 bytes that file systems allow a name
_WRITER = r"[0-9a-f]{8}-(?!0{8})\d{8}-[0-9a-f]{12}"
_COMMIT = re.compile(rf"(?:.*/)?({_WRITER})/(\d{{10}})\.parquet")
_WRITERS_FILE = re.compile(rf"(?:.*/)?({_WRITER})-(\d{{10}})\.parquet")
_CHECKPOINT = re.compile(r"(?:.*/)?[0-9a-f]{8}-checkpoint-(\d{10})\.parquet")
_CHECKPOINTS_FILE = re.compile(r"(?:.*/)?[0-9a-f]{8}-checkpoint-(\d{10})-[0-9a-f]{12}\.parquet")
_WRITERS_FOLDER = re.compile(rf"commits/[^/]+/({_WRITER})/[^/]+")
_SEAL = re.compile(rf".*/{SEALS}/({_WRITER})-(\d{{10}})")
_REVISION = re.compile(rf".*/{REVISIONS}/[0-9a-f]{{8}}-(\d{{19}})-{_WRITER}")
_DELETION = re.compile(rf".*/{DELETES}/[0-9a-f]{{8}}-\d{{20}}-[0-9a-f]{{12}}\.parquet")
_SKIPPED = re.compile(rf".*/{SKIPPED}/[0-9a-f]{{8}}-(\d{{10}})")
_ATTEMPT = re.compile(r"(?:.*/)?[0-9a-f]{8}-attempt-(\d{10})\.parquet")
_PART_AID = re.compile(rf".*/{PARTS}/[0-9a-f]{{8}}-checkpoint-\d{{10}}-[0-9a-f]{{12}}\.parquet")
_UPKEEP_STATUS = re.compile(rf".*/{UPKEEP}/[0-9a-f]{{8}}\.json")
_MARKER = re.compile(rf"(?:.*/)?({_WRITER})-at-(\d{{10}})")
_PARTITION = re.compile(r"request_bucket=\d+|request=.+")
_TOMBSTONE = re.compile(r"([0-9a-f]{8})-deleted")


def _escape(text: str) -> str:
    escaped = quote(text, safe="")
    if len(escaped) <= _MAX_ESCAPED:
        return escaped
    return f"{quote(text[:12], safe='')}~{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def new_uid() -> str:
    return os.urandom(4).hex()


def run_folder(name: str) -> str:
    return f"run={_escape(name)}"


def run_name(folder: str) -> str:
    """For messages: a long name's folder has only its beginning."""
    return unquote(folder.removeprefix("run="))


def manifest(folder: str) -> str:
    return f"{RUNS}{folder}/run.json"


def bucket_partition(request_id: str, buckets: int) -> str:
    return f"request_bucket={zlib.crc32(request_id.encode()) % buckets}"


def request_partition(request_id: str) -> str:
    return f"request={_escape(request_id)}"


def partition_of(token_file: str) -> str:
    return token_file.split("/")[-2]


def parse_commit(key: str) -> tuple[str, int] | None:
    """The writer and the sequence number of a commit file."""
    return _writer_and_sequence(_COMMIT.fullmatch(key))


def parse_writers_file(key: str) -> tuple[str, int] | None:
    """The commit that a writer's token file or rollup was written for."""
    return _writer_and_sequence(_WRITERS_FILE.fullmatch(key))


def parse_writers_folder(key: str) -> str | None:
    """The writer in whose folder of commits this file lies."""
    return match[1] if (match := _WRITERS_FOLDER.fullmatch(key)) else None


def parse_marker(key: str) -> tuple[str, int] | None:
    """The commit that a writer has made, or is about to make."""
    return _writer_and_sequence(_MARKER.fullmatch(key))


def parse_seal(key: str) -> tuple[str, int] | None:
    """The commit that a closed writer's receipt names as its last."""
    return _writer_and_sequence(_SEAL.fullmatch(key))


def parse_revision(key: str) -> int | None:
    return int(match[1]) if (match := _REVISION.fullmatch(key)) else None


def parse_skipped(key: str) -> int | None:
    """The checkpoint that a compaction passed over, because its head was unfinished."""
    return int(match[1]) if (match := _SKIPPED.fullmatch(key)) else None


def _writer_and_sequence(match: re.Match[str] | None) -> tuple[str, int] | None:
    return (match[1], int(match[2])) if match else None


def parse_checkpoint(key: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(key)) else None


def parse_attempt(key: str) -> int | None:
    return int(match[1]) if (match := _ATTEMPT.fullmatch(key)) else None


def parse_checkpoints_file(key: str) -> int | None:
    """The checkpoint that a compaction's file was written for."""
    return int(match[1]) if (match := _CHECKPOINTS_FILE.fullmatch(key)) else None


def parse_tombstone(name: str) -> str | None:
    return match[1] if (match := _TOMBSTONE.fullmatch(name)) else None


def generation(writer: str) -> int:
    return int(writer.split("-")[1])


def base_revision(writer: str) -> int:
    """That of this writer's annotations which have none of their own. So those are in the order of their ids."""
    return generation(writer) << 32


def missing_generations(writers: Iterable[str]) -> list[int]:
    """Each writer's generation is one more than an earlier writer's, so a gap means that one is gone."""
    present = set(map(generation, writers))
    return [number for number in range(1, max(present, default=0)) if number not in present]


def is_writer(name: str) -> bool:
    return re.fullmatch(_WRITER, name) is not None


@dataclass(frozen=True)
class RunKeys:
    folder: str
    uid: str

    @property
    def manifest(self) -> str:
        return manifest(self.folder)

    @property
    def tombstone_name(self) -> str:
        return f"{self.uid}-deleted"

    def area(self, area: str) -> str:
        """The run's folder under runs, commits, BOOKKEEPING or one of DATA_AREAS."""
        return f"{area}/{self.folder}/"

    def owns(self, key: str) -> bool:
        """Whether this is one of this very run's files, in its place and not a copy. The manifest is not."""
        if key.startswith(BOOKKEEPING):
            folder, _, name = key.removeprefix(self.area(BOOKKEEPING)).partition("/")
            is_ours = any(
                pattern.fullmatch(key) for pattern in (_SEAL, _REVISION, _DELETION, _SKIPPED, _PART_AID, _UPKEEP_STATUS)
            )
            return is_ours and name.startswith(self.uid) and "/" not in name and key == self.bookkeeping(folder) + name
        if commit := parse_commit(key):
            return commit[0].startswith(self.uid) and key == self.commit(*commit)
        if number := parse_checkpoint(key):
            return key == self.checkpoint(number)
        if number := parse_attempt(key):
            return key == self.attempt(number)
        if marked := parse_marker(key):
            return marked[0].startswith(self.uid) and key == self.marker(*marked)
        if key == self.upgrade_notice:
            return True
        stem = key.rpartition("/")[2].removesuffix(".parquet")
        if not (stem.startswith(self.uid) and (parse_writers_file(key) or parse_checkpoints_file(key))):
            return False
        if _PARTITION.fullmatch(partition := partition_of(key)):
            return key == self.token_file(partition, stem)
        return key in (self.rollup_file(stem), self.entries_file(stem))

    def next_writer(self, names: list[str]) -> str:
        """A writer id that sorts after those of all writers that have committed so far, with no clock involved."""
        newest = max((generation(name) for name in names if is_writer(name)), default=0)
        return f"{self.uid}-{newest + 1:08d}-{os.urandom(6).hex()}"

    def unknown_writer(self, generation: int) -> str:
        """Stands for a writer of which nothing else is left."""
        return f"{self.uid}-{generation:08d}-{0:012x}"

    def commit(self, writer: str, sequence: int) -> str:
        return f"{self.area('commits')}{writer}/{sequence:010d}.parquet"

    def checkpoint(self, number: int) -> str:
        return f"{self.area('commits')}{self.uid}-checkpoint-{number:010d}.parquet"

    def marker(self, writer: str, sequence: int) -> str:
        return f"{self.area('commits')}{writer}-at-{sequence:010d}"

    @property
    def upgrader(self) -> str:
        """Only release 0.1.0 takes this for a writer. So no checkpoint covers its commit, and that release reads it."""
        return f"{self.uid}-{0:08d}-{2:012d}"

    @property
    def upgrade_notice(self) -> str:
        return self.commit(self.upgrader, 0)

    def attempt(self, number: int) -> str:
        return f"{self.area('commits')}{self.uid}-attempt-{number:010d}.parquet"

    def writers_stem(self, writer: str, sequence: int) -> str:
        return f"{writer}-{sequence:010d}"

    def new_checkpoints_stem(self, number: int) -> str:
        return f"{self.uid}-checkpoint-{number:010d}-{os.urandom(6).hex()}"

    def token_file(self, partition: str, stem: str) -> str:
        return f"{self.area('tokens')}{partition}/{stem}.parquet"

    def rollup_file(self, stem: str) -> str:
        return f"{self.area('expert_load')}{stem}.parquet"

    def entries_file(self, stem: str) -> str:
        return f"{self.area('checkpoints')}{stem}.parquet"

    def bookkeeping(self, folder: str) -> str:
        return f"{self.area(BOOKKEEPING)}{folder}/"

    def part_aid(self, stem: str) -> str:
        """A ledger or an index of a checkpoint's part. Either can be made again from its entries."""
        return f"{self.bookkeeping(PARTS)}{stem}.parquet"

    @property
    def upkeep_status(self) -> str:
        return f"{self.bookkeeping(UPKEEP)}{self.uid}.json"

    def seal(self, writer: str, sequence: int) -> str:
        return self.bookkeeping(SEALS) + self.writers_stem(writer, sequence)

    def revision(self, number: int, writer: str) -> str:
        """These keys sort as the annotations do."""
        return f"{self.bookkeeping(REVISIONS)}{self.uid}-{number:019d}-{writer}"

    def deletions_from(self, moment: datetime) -> str:
        """The records of the deletes at this moment or later sort after it."""
        return f"{self.bookkeeping(DELETES)}{self.uid}-{moment.astimezone(UTC):%Y%m%d%H%M%S%f}"

    def new_deletion(self, moment: datetime) -> str:
        return f"{self.deletions_from(moment)}-{os.urandom(6).hex()}.parquet"

    def skipped(self, number: int) -> str:
        return f"{self.bookkeeping(SKIPPED)}{self.uid}-{number:010d}"
