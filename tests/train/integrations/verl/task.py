"""What a user brings to a job: an agent loop and a parser. A model with random weights calls no tool by itself."""

import json

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser

EOS = 0
CALLS = list(range(460, 512))  # each of these tokens ends a turn with a call of the tool


@ToolParser.register("last_token")
class LastToken(ToolParser):
    stop_token_ids = CALLS

    async def extract_tool_calls(self, responses_ids, tools=None):
        last = responses_ids[-1]
        calls = [FunctionCall(name="echo", arguments=json.dumps({"token": last}))] if last in CALLS else []
        return self.tokenizer.decode(responses_ids), calls


class Scripted(AgentLoopBase):
    """It retries a turn, rewrites its history, cuts and appends, and has two outputs."""

    async def run(self, sampling_params, **kwargs):
        prompt = await self.ct_build_initial_tokens(list(kwargs["raw_prompt"]))

        async def turn(history, count):
            params = sampling_params | {"max_tokens": count, "ignore_eos": True}
            return await self.server_manager.generate(kwargs["uid"], prompt_ids=history, sampling_params=params)

        def output(*parts):
            """Each part is a reply, or tokens of our own with their mask."""
            parts = [part if isinstance(part, tuple) else (part.token_ids, 1, part.log_probs) for part in parts]
            return AgentLoopOutput(
                prompt_ids=prompt,
                response_ids=[token for tokens, _, _ in parts for token in tokens],
                response_mask=[mask for tokens, mask, _ in parts for _ in tokens],
                response_logprobs=[value for tokens, _, values in parts for value in values or [0.0] * len(tokens)],
                num_turns=len(parts),
                metrics={},
                extra_fields=dict(first.extra_fields),
            )

        tool = [11, 12, 13]
        first = await turn(prompt, 6)
        await turn(prompt + first.token_ids + tool, 4)
        retried = await turn(prompt + first.token_ids + tool, 5)
        shortened = first.token_ids[:3], 1, first.log_probs[:3]
        last = await turn(prompt + shortened[0] + tool, 7)
        return [
            output(first, (tool, 0, None), retried, (tool, 0, None)),
            output(shortened, (tool, 0, None), last, ([EOS], 1, None)),
        ]
