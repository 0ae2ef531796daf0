"""Asynchronous GRPO with routing replay: a tiny MoE learns to write three digits backwards.

    python examples/grpo.py [LAKE]        # a folder or s3://bucket/prefix

One process samples in bfloat16, one policy version behind, and writes rollouts and rewards to the lake. Another follows
the lake and trains in float32 on the experts that sampled each token. Nothing passes from the first to the second but
through the lake. The weights go back through a folder.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import sys
import tempfile
import time
import uuid
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import routelake
from routelake.capture import model_shape, record_generate
from routelake.train import Follower, replay

DIGITS, LENGTH = 8, 3
EQUALS, PAD = DIGITS, DIGITS + 1
PROMPTS, SAMPLES = 32, 8  # in a step, and for each prompt
PATIENCE = 120  # seconds that either process waits for the other


def new_model():
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=DIGITS + 2,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        initializer_range=0.06,
        pad_token_id=PAD,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def rollouts(run, weights, steps):
    torch.set_num_threads(1)
    model = new_model().to(torch.bfloat16).eval()
    with run.writer(source="transformers") as writer:
        for step in range(steps):
            version = max(step - 1, 0)  # so this step is sampled while the one before is trained on
            if version:
                model.load_state_dict(take_weights(weights / f"{version}.pt"))
            digits = torch.randint(DIGITS, (PROMPTS, LENGTH))
            prompts = torch.nn.functional.pad(digits, (0, 1), value=EQUALS)
            groups = [f"step{step}-prompt{number}" for number in range(PROMPTS)]
            request_ids = [f"{group}-sample{number}" for group in groups for number in range(SAMPLES)]
            with record_generate(model, writer) as recording:
                sequences = recording.generate(
                    input_ids=prompts,
                    attention_mask=torch.ones_like(prompts),
                    max_new_tokens=LENGTH,
                    do_sample=True,
                    num_return_sequences=SAMPLES,
                    request_ids=request_ids,
                    groups=groups,
                    step=step,
                    policy_version=version,
                )
            right = sequences[:, -LENGTH:] == sequences[:, :LENGTH].flip(1)
            for request_id, reward in zip(request_ids, right.float().mean(1).tolist(), strict=True):
                writer.annotate(request_id, reward=reward)
            writer.flush()
    run.finish()


def take_weights(path):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        if time.monotonic() > deadline:
            sys.exit("the trainer has stopped")
        time.sleep(0.005)
    state = torch.load(path)
    path.unlink()
    return state


def trainer(run, weights, steps):
    torch.set_num_threads(1)
    model = new_model().train()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    follower = Follower(run, PROMPTS, group_size=SAMPLES, annotations=["reward"], timeout=PATIENCE)
    for version, batch in enumerate(follower, 1):
        rewards = torch.tensor([each["reward"] for each in batch.annotations]).view(-1, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        advantages, response = advantages.view(-1, 1), batch.targets >= 0

        with replay(model, batch) as replayed:
            logits = model(**batch.model_inputs()).logits
            logprobs = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.targets, reduction="none")
            ratio = (logprobs - batch.target_logprobs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
            entropy = torch.distributions.Categorical(logits=logits).entropy()
            (-(gain + 0.1 * entropy)[response].mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        torch.save(model.state_dict(), weights / "partial")
        (weights / "partial").rename(weights / f"{version}.pt")
        follower.min_policy_version = version - 1
        if version % 10 == 0 or version == steps:
            share = replayed.report().router_share
            print(f"step {version - 1:3}: reward {rewards.mean():.2f}, replay overruled {share:.1%} of the routers")
    if follower.timed_out:
        sys.exit("the rollouts have stopped")


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("lake", nargs="?", default="demo-lake")
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    run = routelake.Lake(options.lake).create_run(f"grpo-{uuid.uuid4().hex[:8]}", model_shape(new_model()))
    print(f"Training into run {run.name} of {options.lake}", flush=True)

    with tempfile.TemporaryDirectory() as weights:
        arguments, spawn = (run, Path(weights), options.steps), multiprocessing.get_context("spawn")
        running = [spawn.Process(target=role, args=arguments, daemon=True) for role in (rollouts, trainer)]
        for process in running:
            process.start()
        while running:
            ended = multiprocessing.connection.wait([process.sentinel for process in running])
            for process in [each for each in running if each.sentinel in ended]:
                process.join()
                running.remove(process)
                if process.exitcode:
                    sys.exit(1)

    rewards = routelake.connect(options.lake).sql(
        "SELECT min(step) AS first_step, max(step) AS last_step, round(avg(annotations['reward']), 3) AS reward "
        "FROM requests WHERE run = $run GROUP BY step // 20 ORDER BY first_step",
        params={"run": run.name},
    )
    print(f"Rewards, from the lake:\n{rewards}")


if __name__ == "__main__":
    main()
