"""A real vLLM's writer, turned to the tier by the environment alone."""

import base64
import io
import os
import signal

import numpy as np
import pytest

import routelake
from tests import mooncake_server
from tests.capture.engines.vllm.test_server import SAMPLE, running
from tests.lake.hot_tier.common import answer


def test_a_reply_is_readable_before_its_commit_and_a_hung_tier_holds_up_none(tmp_path, monkeypatch):
    (tmp_path / "packages").mkdir()  # vLLM's environment borrows our Mooncake
    (tmp_path / "packages/mooncake").symlink_to(os.path.dirname(mooncake_server.INSTALLED.origin))
    monkeypatch.setenv("ROUTELAKE_VLLM_PATH", str(tmp_path / "packages"))
    with mooncake_server.Master() as master:
        monkeypatch.setenv("ROUTELAKE_HOT_TIER", f"{master.url}?memory_mib=64")
        with running(tmp_path) as server:
            hot, cold = server.run, routelake.Lake(tmp_path / "lake", hot_tier="").run("r")
            reply = server.post("/v1/completions", **SAMPLE, prompt=[5, 6, 7], n=2, routelake={"request_id": "a"})
            early = []
            for choice in reply["choices"]:
                routing = hot.get(key := f"a#{choice['index']}", timeout=60)
                own = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
                np.testing.assert_array_equal(routing.experts[:-1], own[:, list(routing.layers)])
                early.append(answer(hot, key))
                with pytest.raises(routelake.NotFoundError):
                    cold.get(key)

            master.process.send_signal(signal.SIGSTOP)
            reply = server.post("/v1/completions", **SAMPLE, prompt=[8, 9], routelake={"request_id": "b"})
            server.run = cold
            server.assert_holds("b", [8, 9], reply["choices"][0])
            assert early == [answer(cold, f"a#{choice}") for choice in range(2)]
