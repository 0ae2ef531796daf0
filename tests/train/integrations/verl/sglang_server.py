"""verl's real SGLang server with our part in it, in SGLang's environment and without Ray. Writes `verdict`."""

import asyncio
import os
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def bridge():
    """verl 0.9.1 is for SGLang 0.5. This is enough for its server to start 1.0.1, though not to update its weights."""
    from sglang.srt import utils
    from sglang.srt.entrypoints import server_utils

    utils.set_prometheus_multiproc_dir = server_utils.set_prometheus_multiproc_dir
    from verl.workers.rollout.sglang_rollout import async_sglang_server

    names = [SimpleNamespace(name=name) for name in async_sglang_server.ServerArgs.__struct_fields__]
    async_sglang_server.dataclasses = SimpleNamespace(fields=lambda _: names)


async def main(folder):
    import hydra
    import torch
    import transformers
    from verl.workers.rollout.llm_server import LLMServerClient
    from verl.workers.rollout.replica import RolloutMode

    import routelake
    from routelake.train.integrations.job.settings import Settings
    from routelake.train.integrations.verl import agents, configuration, internals, servers
    from tests.capture.hooks import router_outputs, stacked

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", os.environ["OVERRIDES"].split())
    configuration.amend(config, Settings(lake=str(folder / "lake"), run="r"))
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    try:
        servers.check("sglang")
    except routelake.InputError as error:
        assert "rollout.name=sglang" in str(error)
    else:
        raise AssertionError("this verl can load this SGLang: try a whole job, and correct docs/verl.md")
    bridge()
    servers.check("sglang")
    theirs = internals.find("verl.workers.rollout.sglang_rollout.async_sglang_server:SGLangHttpServer")
    server = type("Server", (servers.Recording, theirs), {})(rollout, model, RolloutMode.STANDALONE, [], 0, 0, 1, "", 0)
    await server.launch_server()
    await server.set_global_steps(4)

    class Client(LLMServerClient):
        async def _acquire_server(self, *args, **kwargs):
            return "only", SimpleNamespace(generate=SimpleNamespace(remote=server.generate))

        def _release_server(self, *args, **kwargs):
            pass

    async def two_turns(params, trajectory, **prompt):
        tokens = [5, 6, 7]
        for tool in ([8, 9], []):
            tokens = (
                tokens + (await client.generate("sticky", prompt_ids=tokens, sampling_params=params)).token_ids + tool
            )
        return tokens

    client = Client(config)
    worker = SimpleNamespace(llm_client=client, rollout_config=rollout)
    worker._run_agent_loop = worker._agent_loop_postprocess = two_turns
    agents.install(worker, 0, ())
    params = {"max_tokens": 5, "ignore_eos": True, "logprobs": True}
    await client.generate("validation", prompt_ids=[5, 6], sampling_params=dict(params))
    tokens = await worker._run_agent_loop(params, {"validate": False}, uid="u", session_id=0, global_steps=5)
    await server.flush_routing()

    run = routelake.Lake(folder / "lake").run("r")
    [routing] = run.get_many(run.request_ids())
    assert (routing.request_id, routing.step, routing.group) == ("u_0-0-0", 5, "u")
    assert routing.token_ids.tolist() == tokens and routing.sampled.sum() == 10
    assert routing.valid[:-1].all() and set(routing.policy_version[:-1]) == {4}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    with router_outputs(reference) as passes:
        reference(torch.tensor([tokens[:-1]]))
    np.testing.assert_array_equal(np.sort(routing.experts[:-1]), np.sort(stacked(passes[0])))
    (folder / "verdict").write_text("passed")


if __name__ == "__main__":
    try:
        asyncio.new_event_loop().run_until_complete(main(Path.cwd()))
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # verl never stops its server, and Python would wait for SGLang's processes. The test ends them.
