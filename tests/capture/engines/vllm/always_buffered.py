"""Makes one GPU take the path of data parallelism, through vLLM's buffer. Each worker imports it, for `Extension`."""

from routelake.capture.engines.vllm.internals import wrap_class
from routelake.capture.engines.vllm.routers import RouterTap


class Extension:
    pass


def start(original, tap, *args):
    original(*args)
    tap._use_buffer()


wrap_class(RouterTap, "__init__", start)
