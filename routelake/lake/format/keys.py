"""The object keys of a lake. Users' text enters a key only through `_escape`.

Every file's name begins with its run's uid, so a run that is deleted and created again shares none with its namesake.
"""

import hashlib
import os
import re
import zlib
from dataclasses import dataclass
from urllib.parse import quote, unquote

RUNS = "runs/"
DATA_AREAS = ("tokens", "expert_load", "checkpoints")

_MAX_ESCAPED = 200  # with "request=" in front, within the 255 bytes that file systems allow a name
_WRITER = r"[0-9a-f]{8}-\d{8}-[0-9a-f]{12}"
_COMMIT = re.compile(rf"(?:.*/)?({_WRITER})/(\d{{10}})\.parquet")
_WRITERS_FILE = re.compile(rf"(?:.*/)?({_WRITER})-(\d{{10}})\.parquet")
_CHECKPOINT = re.compile(r"(?:.*/)?[0-9a-f]{8}-checkpoint-(\d{10})\.parquet")
_CHECKPOINTS_FILE = re.compile(r"(?:.*/)?[0-9a-f]{8}-checkpoint-(\d{10})-[0-9a-f]{12}\.parquet")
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


def _writer_and_sequence(match: re.Match[str] | None) -> tuple[str, int] | None:
    return (match[1], int(match[2])) if match else None


def parse_checkpoint(key: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(key)) else None


def parse_checkpoints_file(key: str) -> int | None:
    """The checkpoint that a compaction's file was written for."""
    return int(match[1]) if (match := _CHECKPOINTS_FILE.fullmatch(key)) else None


def parse_tombstone(name: str) -> str | None:
    return match[1] if (match := _TOMBSTONE.fullmatch(name)) else None


def generation(writer: str) -> int:
    return int(writer.split("-")[1])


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
        """The run's folder under runs, commits, or one of DATA_AREAS."""
        return f"{area}/{self.folder}/"

    def owns(self, key: str) -> bool:
        """Whether this is a data file, a commit or a checkpoint of this very run, in its place and not a copy."""
        if commit := parse_commit(key):
            return commit[0].startswith(self.uid) and key == self.commit(*commit)
        if number := parse_checkpoint(key):
            return key == self.checkpoint(number)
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

    def commit(self, writer: str, sequence: int) -> str:
        return f"{self.area('commits')}{writer}/{sequence:010d}.parquet"

    def checkpoint(self, number: int) -> str:
        return f"{self.area('commits')}{self.uid}-checkpoint-{number:010d}.parquet"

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
