"""A file's text, a piece at a time. Gzip and the encoding are told from the content, so a pipe works too."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

CHUNK = 1 << 20
DAMAGE = OSError, EOFError, zlib.error, ValueError  # what reading may raise

_OTHER_FORMATS = {
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PAR1": "Parquet",
}


def text_chunks(file: io.BufferedReader) -> Iterator[str]:
    """Unlike a text file's `read`, this hands over all that precedes any damage."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    data = stream.read(8)
    for magic, name in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise ValueError(f"it is a {name} file; JSON and JSON Lines are read, plain or gzipped")
    # A byte that is not UTF-8 is harmless in a message's text, and is refused later in an id or a label.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("surrogateescape")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    while data:
        yield lines.decode(data)
        data = stream.read1(CHUNK)
    yield lines.decode(b"", final=True)
