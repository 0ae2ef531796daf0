"""The part in verl's agent loop workers: it tags each call to an engine, and gives each trajectory its key.

It sits below the agent loops, so verl's own and a user's need no change.
"""

import json
from contextvars import ContextVar
from typing import Any

from verl.workers.rollout.llm_server import LLMServerClient

from routelake.models.patches import Wrapper
from routelake.train.integrations.job.labels import labels_of
from routelake.train.integrations.verl import internals
from routelake.train.integrations.verl.episodes import Episode
from routelake.train.integrations.verl.samples import KEYS

_TAGS_IN = {"vllm": "extra_args", "sglang": "custom_params"}  # among the sampling parameters
_MEDIA = ("video_data", "audio_data", "image_data")  # images last, since a tool may add some

_episode: ContextVar[Episode | None] = ContextVar("episode", default=None)


def install(worker: Any, attempt: int, rollup_labels: tuple[str, ...]) -> None:
    worker.routelake = Agents(worker, attempt, rollup_labels)


def take_rewards(worker: Any) -> dict[str, float]:
    """By key, since the last call. Groups that verl filters out or drops are among them."""
    rewards: dict[str, float] = worker.routelake.rewards
    worker.routelake.rewards = {}
    return rewards


class Agents:
    def __init__(self, worker: Any, attempt: int, rollup_labels: tuple[str, ...]) -> None:
        self.rewards: dict[str, float] = {}
        self._attempt, self._rollup_labels, self._engine = attempt, rollup_labels, worker.rollout_config.name
        internals.wrap_agent_loops(worker, self._run, self._publish)
        # On the class, because the client that resumes aborted rollouts makes each of its calls through `super`.
        generate = LLMServerClient.generate

        async def tagged(client: Any, *args: Any, **kwargs: Any) -> Any:
            if client is not worker.llm_client or (episode := _episode.get()) is None:
                return await generate(client, *args, **kwargs)
            return await self._generate(episode, generate, client, *args, **kwargs)

        LLMServerClient.generate = tagged

    async def _run(self, run: Wrapper, /, sampling_params: Any, trajectory: Any, **prompt: Any) -> Any:
        """verl gives each trajectory a task, and so a context, of its own."""
        if not trajectory["validate"]:
            labels = labels_of(prompt, self._rollup_labels, "data_source", "agent_name")
            tags = {"step": int(prompt["global_steps"]), "group": prompt["uid"], "labels": labels}
            _episode.set(Episode(f"{prompt['uid']}_{prompt['session_id']}", tags | {"attempt": self._attempt}))
        return await run(sampling_params, trajectory, **prompt)

    async def _generate(self, episode: Episode, generate: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        media = [each for name in _MEDIA for each in kwargs.get(name) or ()]
        request, tags = episode.begin(kwargs["prompt_ids"], media)
        params, place = kwargs["sampling_params"], _TAGS_IN[self._engine]
        kwargs["sampling_params"] = {**params, place: {**(params.get(place) or {}), "routelake": tags}}
        reply = await generate(*args, **kwargs)
        if reply.token_ids or self._engine == "vllm":  # verl empties a reply of SGLang's that lacks logprobs
            episode.end(request, reply.token_ids)
        return reply

    async def _publish(self, publish: Wrapper, /, output: Any, validate: bool, **prompt: Any) -> Any:
        if (episode := _episode.get()) is None:
            return await publish(output, validate, **prompt)
        outputs = output if isinstance(output, list) else [output]
        holders = [episode.holder(each.prompt_ids, each.response_ids, each.response_mask) for each in outputs]
        published = await publish(output, validate, **prompt, **{KEYS: json.dumps(holders)})
        for each, (key, _) in zip(outputs, holders, strict=True):
            if key is not None and each.reward_score is not None:
                self.rewards[key] = float(each.reward_score)
        return published
