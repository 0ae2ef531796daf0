"""Our own calls to a vLLM server, beside a client that retries as TRL's does."""

from types import SimpleNamespace

import pytest
import requests

from routelake import StorageError
from routelake.train.integrations.job.settings import Settings
from routelake.train.integrations.trl.engines import Server
from tests.lake import fault_proxy


def test_a_flush_is_asked_for_once_so_that_the_timeout_holds(s3_endpoint):
    session, keys = requests.Session(), []
    retries = requests.adapters.Retry(5, status_forcelist=[503], allowed_methods=["POST"])
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
    session.headers["Authorization"] = "Bearer key"

    def answer(handler):
        keys.append(handler.headers["Authorization"])
        handler.reply(200 if len(keys) == 1 else 503, b"the store is away")

    with fault_proxy.serve(s3_endpoint) as server:
        server.faults.append(fault_proxy.Fault("POST", "/routelake/flush", answer, times=99))
        client = SimpleNamespace(session=session, base_url=server.endpoint)
        trainer = SimpleNamespace(vllm_generation=SimpleNamespace(vllm_client=client))
        with pytest.raises(StorageError, match="the store is away"):
            Server(trainer, Settings(lake="lake", run="run")).flush()
    assert keys == ["Bearer key"] * 2  # the first is at the start
