"""An HTTP proxy on loopback that passes requests to the test's S3 server, and breaks those that a test names."""

import http.client
import socket
import struct
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests import s3_server


@dataclass
class Fault:
    method: str
    in_path: str
    action: object  # takes the handler
    times: float = 1
    hits: int = 0


def error(status, code):
    return lambda handler: handler.reply(
        status, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
    )


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.close_connection = True


def hang(handler):
    handler.connection.recv(1)  # until the client gives up
    handler.close_connection = True


def lose_reply(handler):
    handler.forward()
    reset(handler)


def cut_body(handler):
    status, body, headers = handler.forward()
    handler.reply(status, body, headers, sent=len(body) // 2)
    handler.close_connection = True


def fail_one_key(handler):
    """A batch delete that succeeds as a call, and says that its first key was not deleted."""
    key = handler.body.split(b"<Key>")[1].split(b"</Key>")[0]
    handler.server.undeleted.append(key.decode())
    if handler.body.count(b"<Key>") > 1:
        handler.server.delete([part.split(b"</Key>")[0].decode() for part in handler.body.split(b"<Key>")[2:]])
    handler.reply(200, b"<DeleteResult><Error><Key>%s</Key><Code>InternalError</Code></Error></DeleteResult>" % key)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            faults = (f for f in self.server.faults if f.method == self.command and f.in_path in self.path)
            if fault := next((fault for fault in faults if fault.hits < fault.times), None):
                fault.hits += 1
        if fault:
            fault.action(self)
        else:
            self.reply(*self.forward())

    do_GET = do_PUT = do_POST = handle_any

    def forward(self):
        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            upstream.request(self.command, self.path, self.body, dict(self.headers))
            response = upstream.getresponse()
            return response.status, response.read(), response.getheaders()
        finally:
            upstream.close()

    def reply(self, status, body, headers=(), sent=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


@contextmanager
def serve(endpoint):
    """Yield the proxy. Its `faults` is a list of Fault, and `endpoint` its own address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.upstream, proxy.endpoint = endpoint.removeprefix("http://"), f"http://127.0.0.1:{proxy.server_port}"
        proxy.faults, proxy.lock, proxy.undeleted = [], threading.Lock(), []
        s3 = s3_server.client(endpoint)
        proxy.delete = lambda keys: [s3.delete_object(Bucket=s3_server.BUCKET, Key=key) for key in keys]
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
