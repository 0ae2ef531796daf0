"""A dashboard and a browser on loopback, for tests and benchmarks."""

import os
import shutil
import threading
from contextlib import contextmanager

import routelake
from routelake.dashboard import app, server

CHROMIUM = os.environ.get("ROUTELAKE_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
_STAY_HERE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def serve(lake, **options):
    """Yield the URL of a dashboard that runs in a thread."""
    with server.listen("127.0.0.1", 0) as listener:
        running = server.create_server(app.create_app(routelake.Lake(lake), app.Options(**options)))
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.should_exit = True
            thread.join()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_STAY_HERE)
