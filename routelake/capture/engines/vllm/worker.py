"""The part in each of vLLM's workers: it holds the recorder, and applies the scheduler's events before each step."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.distributed import get_tp_group

from routelake.capture.engines.serving.options import Options
from routelake.capture.engines.serving.recording import Recording
from routelake.capture.engines.vllm import internals
from routelake.capture.engines.vllm.messages import CONTROL, EVENTS, Event
from routelake.capture.engines.vllm.routers import RouterTap
from routelake.kernels.layout import Layout
from routelake.lake.shape import ModelShape
from routelake.models.patches import wrap


def device_bytes(kv_cache_config: Any, options: Options, shape: ModelShape) -> int:
    """What the recorder takes beside this KV cache."""
    _, page_size = internals.token_group(kv_cache_config)
    row_bytes = 8 * Layout(shape.num_moe_layers, shape.num_experts, shape.top_k).num_columns
    return int(kv_cache_config.num_blocks) * page_size * row_bytes + options.staging_bytes


class WorkerTap:
    def __init__(self, worker: Any, kv_cache_config: Any, options: Options, shape: ModelShape) -> None:
        config = worker.vllm_config
        group, page_size = internals.token_group(kv_cache_config)
        self._recording = Recording(
            options,
            shape,
            model=config.model_config.model,
            engine="vllm",
            stores=get_tp_group().rank_in_group == 0,  # the ranks of one engine route alike
            num_blocks=kv_cache_config.num_blocks,
            page_size=page_size,
            device=worker.device,
        )
        self._recorder = self._recording.recorder
        self._routers = RouterTap(self._recording, shape, worker.model_runner, kv_cache_config, group)
        self._flusher = ThreadPoolExecutor(1, "routelake-flush")
        self._flushes: dict[str, Future[None]] = {}
        wrap(worker, "compile_or_warm_up_model", self._warm_up)
        wrap(worker, "execute_model", self._execute)
        wrap(worker, "shutdown", self._shutdown)
        wrap(worker.model_runner, "_dummy_run", self._dummy_run)
        setattr(worker, CONTROL, self.control)

    def control(self, events: list[Event], action: str, value: Any) -> dict[str, Any]:
        """Nothing here waits for the store. A flush begins under the name `value`, and is asked for until it ends."""
        self._apply(events)
        if action == "policy_version":
            self._apply([("set_policy_version", (value,))])
        elif action in ("suspend", "resume"):
            self._apply([(action, ())])
        elif action == "begin_flush":
            self._recording.begin_flush()
        elif action == "flush":
            if value not in self._flushes:
                self._flushes[value] = self._flusher.submit(self._recorder.flush)
            if not (flush := self._flushes[value]).done():
                return {"pending": True}
            if len(self._flushes) > 1024:  # other engines may keep the caller asking, so an ended flush is remembered
                del self._flushes[next(iter(self._flushes))]
            if error := flush.exception():
                return {"error": str(error)}
        return {} if action == "nothing" else {"stats": self._recording.stats()}

    def _apply(self, events: list[Event]) -> None:
        for method, args in events:
            with self._recording.guard(f"applying {method}"):
                if method == "abort_unsampled":  # its rows produced no token, and may not have been computed
                    self._recorder.abort(*args, keep=False)
                else:
                    getattr(self._recorder, method)(*args)

    def _execute(self, original: Callable[..., Any], scheduler_output: Any) -> Any:
        if events := getattr(scheduler_output, EVENTS, None):
            self._apply(events)
        return original(scheduler_output)

    def _warm_up(self, original: Callable[[], Any]) -> Any:
        with self._recorder.dummy_run(), self._routers.warming_up():
            times = original()
            if not self._routers.num_passes:
                self._routers.runner._dummy_run(1)
        self._recorder.check_layers()
        return times

    def _dummy_run(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._recorder.dummy_run():
            return original(*args, **kwargs)

    def _shutdown(self, original: Callable[[], None]) -> None:
        self._recording.close()
        self._flusher.shutdown(wait=False, cancel_futures=True)
        original()
