"""The boto3 client, set up so that S3's look-alikes accept its requests too."""

import base64
import functools
import hashlib
import hmac
import os
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import cachetools

from routelake.lake.threads import PerProcess, new_lock

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# The header with which each kind of store is told not to overwrite, in the order in which they are tried.
CONDITIONS = {
    "If-None-Match": "*",
    "x-oss-forbid-overwrite": "true",  # Alibaba OSS
    "x-cos-forbid-overwrite": "true",  # Tencent COS
    "x-goog-if-generation-match": "0",  # Google Cloud Storage
}

_AMAZON = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_BUCKET_IN_HOST = (".aliyuncs.com", ".myqcloud.com")  # OSS and COS refuse the paths that boto3 gives other endpoints

_SETTINGS_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_SENT_AT_ONCE = 1 << 20  # bytes; for less, asking "Expect: 100-continue" first costs more than it can save

# A forked child must use neither its parent's sockets nor a lock that was held at the fork.
_shared: "PerProcess[cachetools.LRUCache[Any, S3Client]]" = PerProcess(lambda: cachetools.LRUCache(4))
_sharing = PerProcess(new_lock)


def shared_client(read_timeout: float, refused: "S3Client | None" = None) -> "S3Client":
    """This process's client for the settings of now, but not one whose credentials were `refused`.

    To make one takes 30 ms, and to connect it more, which a task that opens a lake for one read would pay each time.
    """
    settings = read_timeout, frozenset(os.environ.items()), *map(_last_change, _SETTINGS_FILES)
    with _sharing():
        if _shared().get(settings) in (None, refused):
            _shared()[settings] = new_client(read_timeout)
        return _shared()[settings]


def _last_change(variable: str) -> int | None:
    with suppress(OSError, RuntimeError):
        return Path(os.environ.get(variable, _SETTINGS_FILES[variable])).expanduser().stat().st_mtime_ns
    return None


def new_client(read_timeout: float) -> "S3Client":
    """From a new session, so that the settings and credentials are those of now.

    Its `put_object` also takes `Condition`, one of CONDITIONS. The body is bytes, or an Arrow BufferReader.
    """
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    # Parsing S3's API description takes four fifths of the time to make a client, so sessions share the result.
    session.register_component("data_loader", _loader())
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    config = Config(
        max_pool_connections=128,
        connect_timeout=10,
        read_timeout=read_timeout,
        retries={"mode": "standard"},
        # boto3's own checksums come in headers and a chunked encoding that other stores refuse, or store as data.
        # Without them it signs the body's SHA-256.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    make = boto3.session.Session(botocore_session=session).client
    client = make("s3", config=config)
    host = urlsplit(client.meta.endpoint_url).hostname or ""
    if host.endswith(_BUCKET_IN_HOST):
        client = make("s3", config=config.merge(Config(s3={"addressing_style": "virtual"})))
    on = client.meta.events.register
    on("provide-client-params.s3.PutObject", _take_condition)
    on("before-call.s3.PutObject", _send_condition)
    on("before-sign.s3.PutObject", _send_small_body_at_once)
    if host.endswith(_AMAZON):
        on("provide-client-params.s3.PutObject", _ask_for_crc32)
    else:
        on("before-sign.s3.DeleteObjects", _md5_for_crc32)
        on("before-send.s3.PutObject", functools.partial(_sign_for_google, session))
    return client


@functools.cache
def _loader() -> Any:
    import botocore.session

    return botocore.session.get_session().get_component("data_loader")


def _parse_time(text: str) -> datetime:
    """As in XML, or as in a header. botocore's own parser takes any format, and with that most of a listing's time."""
    from botocore.utils import parse_timestamp

    try:
        return parsedate_to_datetime(text) if text.endswith("GMT") else datetime.fromisoformat(text)
    except ValueError:
        return parse_timestamp(text)


def _send_small_body_at_once(request: Any, **_: Any) -> None:
    if request.context["size"] < _SENT_AT_ONCE:
        del request.headers["Expect"]


def _take_condition(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    context["condition"] = params.pop("Condition", None)
    body = params["Body"]
    context["size"] = len(body) if isinstance(body, bytes) else body.size()


def _send_condition(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    if header := context["condition"]:
        params["headers"][header] = CONDITIONS[header]


def _ask_for_crc32(params: dict[str, Any], **_: Any) -> None:
    """It is cheaper than SHA-256, and a bucket with Object Lock needs a checksum."""
    params["ChecksumAlgorithm"] = "CRC32"


def _md5_for_crc32(request: Any, **_: Any) -> None:
    """A batch delete must have a checksum, and MD5 is the one that every store knows."""
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _sign_for_google(session: Any, request: Any, **_: Any) -> None:
    """Google refuses its condition beside x-amz headers, so that request is signed anew in Google's own terms."""
    headers, condition = request.headers, "x-goog-if-generation-match"
    if condition not in headers:
        return
    amazons = {name.lower(): headers.pop(name) for name in list(headers) if name.lower().startswith("x-amz-")}
    digest, moment = (amazons[name].decode() for name in ("x-amz-content-sha256", "x-amz-date"))
    url, credentials = urlsplit(request.url), session.get_credentials().get_frozen_credentials()
    signed = {"host": url.netloc, "x-goog-content-sha256": digest, "x-goog-date": moment, condition: "0"}
    names, scope = ";".join(signed), f"{moment[:8]}/auto/storage/goog4_request"
    canonical = "\n".join(
        ["PUT", url.path, "", *(f"{name}:{value}" for name, value in signed.items()), "", names, digest]
    )
    statement = "\n".join(["GOOG4-HMAC-SHA256", moment, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    signature = f"GOOG4{credentials.secret_key}".encode()
    for part in (*scope.split("/"), statement):
        signature = hmac.digest(signature, part.encode(), "sha256")
    who = f"Credential={credentials.access_key}/{scope}"
    headers.update(signed, Authorization=f"GOOG4-HMAC-SHA256 {who}, SignedHeaders={names}, Signature={signature.hex()}")
