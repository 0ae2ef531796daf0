"""The object keys of a lake. Users' text enters a key only through `_escape`."""

import hashlib
import re
import zlib
from urllib.parse import quote

RUNS = "runs/"

_MAX_ESCAPED = 200  # with "request=" in front, within the 255 bytes that file systems allow a name
_WRITER = re.compile(r"\d{8}-[0-9a-f]{12}")
_COMMIT = re.compile(rf".*/({_WRITER.pattern})/(\d{{10}})\.parquet")


def _escape(text: str) -> str:
    escaped = quote(text, safe="")
    if len(escaped) <= _MAX_ESCAPED:
        return escaped
    return f"{quote(text[:12], safe='')}~{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def manifest(run: str) -> str:
    return manifest_in(f"run={_escape(run)}")


def manifest_in(folder: str) -> str:
    """The manifest of a folder that a listing of RUNS gave."""
    return f"{RUNS}{folder}/run.json"


def bucket_partition(request_id: str, buckets: int) -> str:
    return f"request_bucket={zlib.crc32(request_id.encode()) % buckets}"


def request_partition(request_id: str) -> str:
    return f"request={_escape(request_id)}"


def token_file(run: str, partition: str, writer: str, sequence: int) -> str:
    return f"tokens/run={_escape(run)}/{partition}/{writer}-{sequence:010d}.parquet"


def rollup_file(run: str, writer: str, sequence: int) -> str:
    return f"expert_load/run={_escape(run)}/{writer}-{sequence:010d}.parquet"


def commits(run: str, writer: str | None = None) -> str:
    """The folder of a run's commits, or of one writer's."""
    return f"commits/run={_escape(run)}/" + (f"{writer}/" if writer else "")


def commit(run: str, writer: str, sequence: int) -> str:
    return f"{commits(run, writer)}{sequence:010d}.parquet"


def parse_commit(key: str) -> tuple[str, int] | None:
    """The writer and sequence number, or None for a file that is not ours."""
    match = _COMMIT.fullmatch(key)
    return (match[1], int(match[2])) if match else None


def is_writer(folder: str) -> bool:
    return _WRITER.fullmatch(folder) is not None


def next_writer(folders: list[str], nonce: bytes) -> str:
    """A writer id that sorts after those of all writers that have committed so far, with no clock involved."""
    generation = max((int(folder[:8]) for folder in folders if is_writer(folder)), default=0) + 1
    return f"{generation:08d}-{nonce[:6].hex()}"
