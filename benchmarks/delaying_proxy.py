"""A relay on loopback that makes MinIO as slow as S3: python -m benchmarks.delaying_proxy UPSTREAM_PORT

Each reply begins FIRST_BYTE_SECONDS after MinIO's does, and each connection carries BYTES_PER_SECOND either way. It
parses no HTTP, so that it takes little of the CPU that the benchmark needs. It prints its port, and ends with stdin.
"""

import select
import socket
import sys
import threading
import time
from contextlib import suppress

FIRST_BYTE_SECONDS = 0.020
BYTES_PER_SECOND = 90e6

_GO_ON = b"HTTP/1.1 100"  # S3's front end answers "Expect: 100-continue" at once


def relay(client, upstream_port):
    buffer = memoryview(bytearray(256 << 10))
    with client, socket.create_connection(("127.0.0.1", upstream_port)) as server, suppress(OSError):
        ready = select.poll()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ready.register(end, select.POLLIN)
        speaker, due = None, 0.0
        while True:
            source, target = (client, server) if ready.poll()[0][0] == client.fileno() else (server, client)
            if not (size := source.recv_into(buffer)):
                return
            if source is not speaker:
                waits = source is server and buffer[: len(_GO_ON)] != _GO_ON
                speaker, due = source, time.monotonic() + waits * FIRST_BYTE_SECONDS
            due += size / BYTES_PER_SECOND
            if (left := due - time.monotonic()) > 1e-4:
                time.sleep(left)
            target.sendall(buffer[:size])


def accept(listener, upstream_port):
    while True:
        threading.Thread(target=relay, args=(listener.accept()[0], upstream_port), daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=accept, args=(listener, int(sys.argv[1])), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
