"""A small S3 server in memory, which can differ from S3 in the ways that other stores do."""

import base64
import hashlib
import hmac
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests import s3_server


@dataclass(frozen=True)
class Ways:
    condition: str | None = "If-None-Match"  # the header that it obeys; it ignores the others
    taken: tuple[int, str] = (412, "PreconditionFailed")
    refused_headers: tuple[str, ...] = ()  # their beginnings
    batch_delete: bool = True
    start_after: str = "obeyed"  # or "ignored", or "refused"
    ordered: bool = True
    whole_for_long_range: bool = False
    racy: bool = False  # it checks the condition, and stores a little later
    late_listing: bool = False
    clock_offset: float = 0
    may_delete: bool = True


_CHECKSUMS = ("x-amz-checksum", "x-amz-sdk-checksum", "x-amz-trailer")
_EXISTS = 409, "FileAlreadyExists"
STORES = {
    "gcs": Ways("x-goog-if-generation-match", refused_headers=_CHECKSUMS, batch_delete=False),
    "oss": Ways("x-oss-forbid-overwrite", _EXISTS, (*_CHECKSUMS, "if-none-match"), whole_for_long_range=True),
    "cos": Ways("x-cos-forbid-overwrite", _EXISTS, _CHECKSUMS),
    "r2": Ways(refused_headers=_CHECKSUMS),
    "s3-express": Ways(start_after="refused", ordered=False),
    "start-after-ignored": Ways(start_after="ignored"),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.key, self.query = unquote(url.path).partition(f"/{s3_server.BUCKET}/")[2], dict(parse_qsl(url.query))
        self.ways, self.objects = self.server.ways, self.server.objects
        self.server.requests.append((self.command, self.path, self.headers))
        status, body = self.refusal() or getattr(self, self.command.lower())()
        if isinstance(body, str):
            body = (f"<Error><Code>{body}</Code></Error>" if status >= 400 else body).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = handle_any

    def refusal(self):
        names = [name.lower() for name in self.headers]
        if any(name.startswith(self.ways.refused_headers) for name in names):
            return 501, "NotImplemented"
        if any(name.startswith("x-goog-") for name in names):
            if any(name.startswith("x-amz-") for name in names):
                return 400, "ExcessHeaderValues"
            if "goog" not in (self.ways.condition or "") or not self.signed_for_google():
                return 403, "SignatureDoesNotMatch"
        if self.command in ("POST", "DELETE") and not self.ways.may_delete:
            return 403, "AccessDenied"
        return None

    def signed_for_google(self):
        pattern = r"GOOG4-HMAC-SHA256 Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        scope, names, signature = re.fullmatch(pattern, self.headers["Authorization"]).groups()
        lines = "".join(f"{name}:{self.headers[name]}\n" for name in sorted(names.split(";")))
        request = f"PUT\n{self.path}\n\n{lines}\n{names}\n{hashlib.sha256(self.body).hexdigest()}"
        text = (
            f"GOOG4-HMAC-SHA256\n{self.headers['x-goog-date']}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        )
        key = f"GOOG4{s3_server.SECRET}".encode()
        for part in scope.split("/"):
            key = hmac.new(key, part.encode(), hashlib.sha256).digest()
        return signature == hmac.new(key, text.encode(), hashlib.sha256).hexdigest()

    def put(self):
        stored = self.body, time.time() + self.ways.clock_offset
        if self.ways.condition and self.ways.condition in self.headers:
            if self.ways.racy and self.key not in self.objects:
                time.sleep(0.2)
            elif self.objects.setdefault(self.key, stored) is not stored:
                return self.ways.taken
        self.objects[self.key] = stored
        return 200, b""

    def get(self):
        if "list-type" in self.query:
            return self.listing()
        if self.key not in self.objects:
            return 404, "NoSuchKey"
        data = self.objects[self.key][0]
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            if last < len(data) or not self.ways.whole_for_long_range:
                return 206, data[first : last + 1]
        return 200, data

    def listing(self):
        prefix, after = self.query["prefix"], self.query.get("start-after", "")
        if after and self.ways.start_after == "refused":
            return 400, "InvalidRequest"
        after = after if self.ways.start_after == "obeyed" else ""
        entries = {}
        for key, (data, moment) in list(self.objects.items())[: -1 if self.ways.late_listing else None]:
            if key.startswith(prefix) and key > after:
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in self.query:
                    entries[f"{prefix}{name}/"] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                else:
                    modified = f"<LastModified>{datetime.fromtimestamp(moment, UTC).isoformat()}</LastModified>"
                    entries[key] = f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>{modified}</Contents>"
        names = sorted(entries, reverse=not self.ways.ordered)
        first = int(self.query.get("continuation-token", 0))
        stop = first + int(self.query.get("max-keys", 1000))
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{stop}</NextContinuationToken>"
        page = "".join(map(entries.get, names[first:stop])) + (more if stop < len(names) else "")
        return 200, f"<ListBucketResult>{page}</ListBucketResult>"

    def post(self):
        if not self.ways.batch_delete:
            return 400, "NotImplemented"
        if self.headers["Content-MD5"] != base64.b64encode(hashlib.md5(self.body).digest()).decode():
            return 403, "MissingContentMD5"  # a status that we would not work around
        for key in re.findall("<Key>(.*?)</Key>", self.body.decode()):
            self.objects.pop(key, None)
        return 200, "<DeleteResult/>"

    def delete(self):
        return (204, b"") if self.objects.pop(self.key, None) else (404, "NoSuchKey")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serve(ways, monkeypatch):
    """Yield the server, with its `objects`, its `requests` and the `url` of a lake."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.ways, server.objects, server.requests, server.url = ways, {}, [], f"s3://{s3_server.BUCKET}/lake"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
