"""A trainer's use of sglang.Engine, run by SGLang's Python. It takes the Engine's arguments and prints what it saw."""

import asyncio
import json
import os
import sys

import sglang

from routelake import Lake, RouteLakeError
from routelake.capture import control


def refusal(action):
    try:
        action()
    except RouteLakeError as error:
        return str(error)


def tagged(**tags):
    return {"max_new_tokens": 20, "ignore_eos": True, "custom_params": {"routelake": tags}}


async def in_a_loop(engine, prompt):
    await control(engine).aset_policy_version(5)
    await engine.async_generate(input_ids=prompt, sampling_params=tagged(request_id="async"))
    return await control(engine.tokenizer_manager).aflush()


def main(arguments, prompts):
    seen = {"pipeline": refusal(lambda: sglang.Engine(**arguments, pp_size=2))}
    engine = sglang.Engine(**arguments)
    control(engine).set_policy_version(4)
    params = [tagged(request_id=f"p{at}", labels={"at": str(at)}) for at in range(len(prompts))]
    seen["replies"] = engine.generate(input_ids=prompts, sampling_params=params, return_routed_experts=True)
    engine.generate(input_ids=prompts[0], sampling_params=tagged(request_id="n") | {"n": 2})
    engine.generate(input_ids=prompts[0], sampling_params={"max_new_tokens": 2})
    seen["bad tags"] = refusal(lambda: engine.generate(input_ids=prompts[0], sampling_params=tagged(stp=1)))
    seen["stats"] = control(engine).flush()
    seen["flushed"] = Lake(os.environ["ROUTELAKE_LAKE"]).run("r").request_ids()
    seen["async stats"] = engine.loop.run_until_complete(in_a_loop(engine, prompts[1]))
    seen["from another loop"] = asyncio.run(control(engine).astats())
    engine.generate(input_ids=prompts[2], sampling_params=tagged(request_id="last"))
    engine.shutdown()
    seen["after the end"] = refusal(control(engine).flush)
    print(json.dumps(seen, default=str))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
