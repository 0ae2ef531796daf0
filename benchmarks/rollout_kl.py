"""The k3 KL from vLLM's rollouts to a transformers trainer, with native routing and with replay.

`sample LAKE` runs in vLLM's environment, and records the rollouts. `score LAKE` is the trainer's half.
"""

import argparse
import csv
import os
from pathlib import Path

import numpy as np
import torch
import transformers

import routelake
from routelake.capture import control
from routelake.train import collate, measure, replay
from routelake.train.data.batch import NO_TARGET

HERE = Path(__file__).parent
RUN = "vllm"


def sample(options):
    from tests.capture.engines.vllm.launch import environment

    os.environ.update(environment(HF_HUB_OFFLINE=os.environ.get("HF_HUB_OFFLINE", "0")))
    from vllm import LLM, SamplingParams

    with open(HERE / "data" / "prompts.csv", encoding="utf-8") as file:
        prompts = [row["prompt"] for row in csv.DictReader(file)]
    llm = LLM(
        options.model,
        dtype="bfloat16",
        enforce_eager=not torch.cuda.is_available(),
        max_model_len=512,
        max_num_seqs=len(prompts) * options.samples,
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.2,
        seed=0,
        additional_config={"routelake": {"lake": options.lake, "run": RUN}},
    )
    tags = [{"routelake": {"request_id": f"p{number}", "group": f"p{number}"}} for number in range(len(prompts))]
    llm.chat(
        [[{"role": "user", "content": prompt}] for prompt in prompts],
        [SamplingParams(n=options.samples, max_tokens=options.tokens, logprobs=0, extra_args=each) for each in tags],
    )
    print(control(llm).flush())


@torch.no_grad()
def log_ratios(model, batch, block):
    """ln p_train - ln p_rollout of each request's sampled tokens, and the routers' report."""
    with block(model, batch) as state:
        hidden = model.model(**batch.model_inputs()).last_hidden_state
    ratios = []
    for row, sampled in enumerate(batch.targets != NO_TARGET):  # the head only where a token was sampled
        logits = model.lm_head(hidden[row, sampled]) / getattr(model.config, "logits_scaling", 1)
        logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, batch.targets[row, sampled, None])[:, 0]
        ratios.append((logprobs - batch.target_logprobs[row, sampled]).double().cpu().numpy())
    return ratios, state.report()


def score(options):
    run = routelake.Lake(options.lake).run(RUN)
    routings = sorted(run.get_many(run.request_ids()), key=lambda routing: routing.num_tokens)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device).eval()
    ratios, reports = {"native": [], "replay": []}, []
    for start in range(0, len(routings), options.batch_size):
        batch = collate(routings[start : start + options.batch_size]).to(device)
        assert not batch.gaps
        native, report = log_ratios(model, batch, measure)
        ratios["native"] += native
        ratios["replay"] += log_ratios(model, batch, replay)[0]
        reports.append(report)
        print(f"{len(ratios['native'])} of {len(routings)} rollouts", flush=True)

    counts = np.array([len(each) for each in ratios["native"]])
    k3 = {name: np.array([(np.expm1(each) - each).sum() for each in rows]) for name, rows in ratios.items()}
    # Samples of one prompt are alike, so the bootstrap draws whole prompts.
    _, prompt = np.unique([routing.group for routing in routings], return_inverse=True)
    draws = np.random.default_rng(0).integers(prompt.max() + 1, size=(10_000, prompt.max() + 1))
    drawn = {name: np.bincount(prompt, sums)[draws].sum(1) for name, sums in (k3 | {"tokens": counts}).items()}
    row = {"trainer": options.dtype, "rollouts": len(routings), "sampled_tokens": counts.sum()}
    for name, value, spread in [
        ("native_k3", k3["native"].sum() / counts.sum(), drawn["native"] / drawn["tokens"]),
        ("replay_k3", k3["replay"].sum() / counts.sum(), drawn["replay"] / drawn["tokens"]),
        ("ratio", k3["replay"].sum() / k3["native"].sum(), drawn["replay"] / drawn["native"]),
    ]:
        low, high = np.percentile(spread, [2.5, 97.5])
        row |= {name: f"{value:.4g}", f"{name}_low": f"{low:.4g}", f"{name}_high": f"{high:.4g}"}
    row |= {f"{name}_extreme": int((abs(np.concatenate(rows)) > np.log(2)).sum()) for name, rows in ratios.items()}
    report = sum(reports[1:], reports[0])
    row |= {"routers_differ": f"{report.router_share:.4g}", "tokens_differ": f"{report.token_share:.4g}"}
    row |= {"device": device, "versions": f"torch={torch.__version__} transformers={transformers.__version__}"}
    print(row)
    with open(options.output / f"rollout_kl_{options.dtype}.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        writer.writeheader()
        writer.writerow(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=["sample", "score"])
    parser.add_argument("lake")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--samples", type=int, default=6, help="of each of the 16 prompts")
    parser.add_argument("--tokens", type=int, default=128, help="at most, in a rollout")
    parser.add_argument("--dtype", default="bfloat16", help="the trainer's")
    parser.add_argument("--batch-size", type=int, default=12, help="the trainer's")
    parser.add_argument("--output", type=Path, default=HERE / "results")
    options = parser.parse_args()
    (sample if options.half == "sample" else score)(options)


if __name__ == "__main__":
    main()
