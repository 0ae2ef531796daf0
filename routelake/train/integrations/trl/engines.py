"""Recording TRL's rollouts in each of its engines: transformers' generate, and vLLM in this process or as a server."""

import copy
import inspect
import json
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from routelake.capture import Request, control, record_generate
from routelake.capture.engines.transformers.generate import check_method
from routelake.capture.engines.vllm import control as vllm_control
from routelake.errors import InputError, NotFoundError, StorageError
from routelake.lake.run import Run
from routelake.models.patches import Wrapper, wrapped
from routelake.train.integrations.job.life import CLOSE_SECONDS
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.trl import internals

Tags = list[dict[str, Any]]  # for each of this process's prompts

_MAX_REQUESTS = 1024  # that are sent to a server at once


class Engine:
    """Made with the trainer, so that one which cannot record is refused then."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings

    def open(self, run: Run, stack: ExitStack) -> None:
        """Training begins, and the run has been rewound. `stack` is closed when it ends."""

    def recording(self, tags: Tags, policy_version: int) -> AbstractContextManager[None]:
        """Around one turn's generation."""
        raise NotImplementedError

    def begin_flush(self) -> None:
        """On the trainer's thread, once the batch is generated."""

    def flush(self) -> None:
        """On the thread that will fetch the routing."""


class Transformers(Engine):
    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        check_method(trainer.generation_config, {})
        if unknown := sorted(settings.engine.keys() - inspect.signature(Run.writer).parameters.keys()):
            raise InputError(f"without vLLM, routelake's setting 'engine' takes a writer's options, not {unknown[0]!r}")

    def open(self, run: Run, stack: ExitStack) -> None:
        options: dict[str, Any] = {"source": "transformers", "when_full": "drop", **self._settings.engine}
        self._writer = run.writer(**options)
        stack.callback(self._writer.close, CLOSE_SECONDS)
        self._model = self._trainer.accelerator.unwrap_model(self._trainer.model_wrapped)
        # TRL's own log-probabilities are at the sampling temperature.
        recording = record_generate(self._model, self._writer, temperature=self._trainer.temperature)
        self._recording = stack.enter_context(recording)

    @contextmanager
    def recording(self, tags: Tags, policy_version: int) -> Iterator[None]:
        requests = [Request(token_ids=(), blocks=(), **each) for each in tags]
        with wrapped(self._model, "generate", partial(self._recording._record, requests, policy_version)):
            yield

    def flush(self) -> None:
        self._recording._drain()
        self._writer.flush(self._settings.timeout)


class Colocated(Engine):
    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        self._llm, self._group = internals.colocated_engine(trainer)
        self._control = control(self._llm)
        self._control.stats()  # it raises if vLLM did not load the plugin

    @contextmanager
    def recording(self, tags: Tags, policy_version: int) -> Iterator[None]:
        if self._group is not None:  # TRL joins the prompts of the engine's ranks in the same way
            gathered: list[Tags] = [[]] * self._group.size()
            torch.distributed.all_gather_object(gathered, tags, self._group)
            tags = [each for rank in gathered for each in rank]

        def generate(original: Wrapper, prompts: Any, sampling_params: Any, **options: Any) -> Any:
            self._control.set_policy_version(policy_version)
            tagged = [copy.copy(sampling_params) for _ in tags]
            for params, each in zip(tagged, tags, strict=True):
                params.extra_args = (params.extra_args or {}) | {"routelake": each}
            return original(prompts, sampling_params=tagged, **options)

        with wrapped(self._llm, "generate", generate):
            yield

    def begin_flush(self) -> None:
        with suppress(StorageError):  # the writer goes on trying, and the fetch says what is missing
            vllm_control.call(self._llm, "begin_flush")


class Server(Engine):
    """The first process sends every process's prompts."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer, settings)
        if settings.engine:
            raise InputError("routelake's setting 'engine' cannot reach a vLLM server: put it in the server's option")
        self._client = internals.server_client(trainer)
        if self._client is not None:
            for adapter in self._client.session.adapters.values():
                adapter.init_poolmanager(1, _MAX_REQUESTS)
            # With TRL's retries, a flush would be asked for six times while the store is away, and each waited for.
            self._client.session.mount(f"{self._client.base_url}/routelake/flush", type(adapter)(max_retries=0))
            self._call("flush")

    def open(self, run: Run, stack: ExitStack) -> None:
        """Only a request can show that the server's lake is ours, since the two may reach it by different URLs."""
        if self._client is None:
            return
        key = f"probe-{uuid.uuid4().hex}"
        options = {"prompts": [[0]], "max_tokens": 1}
        internals.send_one(self._client.generate, 0, {"request_id": key, "attempt": run.attempt}, options)
        self._call("flush")
        try:
            run.locate([key])
        except NotFoundError:
            raise InputError(f"the vLLM server records into another run than the trainer's: {self._advice()}") from None
        run.delete([key])

    @contextmanager
    def recording(self, tags: Tags, policy_version: int) -> Iterator[None]:
        tags = gather_object(tags)
        if self._client is None:
            yield
            return
        with wrapped(self._client, "generate", partial(self._generate, tags, policy_version)):
            yield

    def flush(self) -> None:
        if self._client is not None:
            self._call("flush")

    def _generate(self, tags: Tags, policy_version: int, original: Wrapper, **options: Any) -> dict[str, Any]:
        """A request for each prompt, since tags are a request's. Its samples still share their prompt's KV."""
        self._call("policy_version", version=policy_version)
        if (samples := options["n"]) > 1:  # the server numbers them
            tags = [
                each | {"request_id": each["group"], "episode": each["episode"] and each["group"]}
                for each in tags[::samples]
            ]
        with ThreadPoolExecutor(min(len(tags), _MAX_REQUESTS)) as pool:
            replies = list(pool.map(lambda n: internals.send_one(original, n, tags[n], options), range(len(tags))))
        return {name: first and [each for one in replies for each in one[name]] for name, first in replies[0].items()}

    def _call(self, action: str, **body: Any) -> None:
        url = f"{self._client.base_url}/routelake/{action}"
        try:
            reply = self._client.session.post(url, json=body, timeout=max(self._settings.timeout, 10))
        except OSError as error:
            raise StorageError(f"the vLLM server did not answer {url}: {error}") from error
        if reply.status_code == 404:
            raise InputError(f"the vLLM server does not record routing: {self._advice()}")
        if not reply.ok:
            raise StorageError(f"the vLLM server answered {url} with {reply.status_code}: {reply.text}")

    def _advice(self) -> str:
        return f"start it with --additional-config '{json.dumps({'routelake': self._settings.engine_option()})}'"


def engine_of(trainer: Any, settings: Settings) -> Engine:
    if not trainer.args.use_vllm:
        return Transformers(trainer, settings)
    return (Server if trainer.args.vllm_mode == "server" else Colocated)(trainer, settings)
