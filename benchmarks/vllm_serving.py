"""Real vLLM over HTTP with no routing, with its own, and with routelake's: python -m benchmarks.vllm_serving [--thin]

Run it in vLLM's environment, with routelake installed, on a GPU with 139 GiB (80 with --thin).
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

import routelake
from benchmarks.capture_common import save
from benchmarks.vllm_client import Client, agents, connect, groups
from tests.capture.engines.vllm import launch
from tests.capture.engines.vllm.models import save_model

SETUPS = ("none", "vllm", "routelake")
_ROUTING = {"num_hidden_layers": 48, "num_experts": 128, "num_experts_per_tok": 8, "mlp_only_layers": []}
_QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
_THIN = {"hidden_size": 256, "moe_intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
_KV_TOKENS = 280_000  # so that nothing is preempted


class Server:
    def __init__(self, routing, model, folder, kv_bytes, stack):
        self.routing, self.lake, self.mark = routing, folder / routing, f"{folder}/{routing}"
        flags = [
            *["--load-format", "dummy", "--worker-cls", "benchmarks.vllm_worker.Worker", "--dtype", "bfloat16"],
            *["--max-model-len", 16448, "--max-num-seqs", 512, "--max-num-batched-tokens", 8192],
            *[
                "--kv-cache-memory-bytes",
                kv_bytes // (3 if routing == "both" else 1),
                "--gpu-memory-utilization",
                0.05,
                "--disable-uvicorn-access-log",
            ],
            "--enable-scale-out",
        ]
        if routing in ("vllm", "both"):
            flags += ["--enable-return-routed-experts"]
        if routing in ("routelake", "both"):
            flags += ["--additional-config", json.dumps({"routelake": {"lake": str(self.lake), "run": "r"}})]
        settings = {"BENCHMARK_SERVER": self.mark, "VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": "1"}
        process, self.url = stack.enter_context(launch.serve(model, flags, folder / f"{routing}.log", **settings))
        self.front_end = psutil.Process(process.pid)

    def processes(self):
        """With the writer's, which is nobody's child."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("BENCHMARK_SERVER") == self.mark:
                    yield process

    def read(self, keys):
        run = routelake.Lake(self.lake).run("r")
        return [routing for first in range(0, len(keys), 64) for routing in run.get_many(keys[first : first + 64])]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def measure(server, workload):
    """Until the client has every reply, and vLLM's routing is decoded or ours is committed."""
    everything, near = list(server.processes()), [server.front_end, psutil.Process()]
    async with connect(server.url) as session:
        client = Client(session, server.routing)
        steps_before = await client.num_eager_steps()
        near_before, all_before, began = cpu_seconds(near), cpu_seconds(everything), time.perf_counter()
        await workload(client)
        replied = time.perf_counter()
        stats = await client.post("/routelake/flush", {}) if server.routing in ("routelake", "both") else {}
        seconds = time.perf_counter() - began
        near_after, all_after = cpu_seconds(near), cpu_seconds(everything)
        eager_steps = await client.num_eager_steps() - steps_before
    assert not any(stats.get(name) for name in ("errors", "lost_requests", "rows_missing", "rows_dropped")), stats
    assert len(client.rows) == (len(client.keys) if server.routing in ("vllm", "both") else 0)
    return client, {
        "seconds": seconds,
        "flush_seconds": began + seconds - replied,
        "tokens_per_second": client.num_tokens / seconds,
        "p99_gap_ms": 1e3 * float(np.percentile(client.gaps, 99)),
        "front_end_and_client_cpu_seconds": near_after - near_before,
        "server_cpu_seconds": all_after - all_before,
        "eager_steps": eager_steps,
    }


async def compare(servers, deadline, max_rounds, name):
    """Each round gives all three the same prompts, in a new order."""
    runs, took = [], 0
    for number in range(max_rounds):
        if (began := time.monotonic()) + took > deadline:
            break
        for offset, workload in enumerate((groups, agents)):
            for turn in range(len(servers)):
                server = servers[(number + turn) % len(servers)]
                client, figures = await measure(server, workload(10 + 2 * number + offset))
                if server.routing == "routelake" and not number:
                    reading = time.perf_counter()
                    assert all(routing.valid[:-1].all() for routing in server.read(client.keys))
                    figures["read_back_seconds"] = time.perf_counter() - reading
                runs.append({"workload": workload.__name__, "round": number, "routing": server.routing, **figures})
                print(runs[-1], flush=True)
        took = time.monotonic() - began
        save(name, list(summarize(runs)))


def summarize(runs):
    """Medians. Ratios are taken within a round, and come with their least and greatest."""
    for workload in ("groups", "agents"):
        of = {name: [run for run in runs if (run["workload"], run["routing"]) == (workload, name)] for name in SETUPS}
        for name, own in of.items():
            row = {"workload": workload, "routing": name, "rounds": len(own)}
            for figure in [figure for figure in own[0] if figure not in ("workload", "round", "routing")]:
                row[figure] = float(np.median([run[figure] for run in own if figure in run]))
            for figure in ("tokens_per_second", "p99_gap_ms", "front_end_and_client_cpu_seconds"):
                ratios = [run[figure] / base[figure] for run, base in zip(own, of["none"], strict=True)]
                row |= {f"{figure}_ratio_{kind.__name__}": float(kind(ratios)) for kind in (np.median, min, max)}
            added = [run["seconds"] - base["seconds"] for run, base in zip(own, of["none"], strict=True)]
            yield row | {f"added_seconds_{kind.__name__}": float(kind(added)) for kind in (np.median, min, max)}


async def exactness(server):
    """Both captures in one engine, on over a million tokens of which no two share a prefix."""
    async with connect(server.url) as session:
        rpc = Client(session, "none").post
        await rpc("/collective_rpc", {"method": "watch_routelake"})
        client, _ = await measure(server, groups(0, num_groups=248, size=1, lengths=(8, 40)))
        [watched] = (await rpc("/collective_rpc", {"method": "watched_routelake"}))["results"]
    row = {"rows": 0, "differ": 0, "equal_to_the_next": 0} | watched
    for routing in server.read(client.keys):
        ours, own = routing.experts[:-1], np.concatenate(client.rows[routing.request_id])
        row["rows"] += len(own)
        row["differ"] += int(((ours != own).any((1, 2)) | ~routing.valid[:-1]).sum())
        row["equal_to_the_next"] += int((ours[1:] == own[:-1]).all((1, 2)).sum())  # or a shift would go unseen
    return row


async def warm_up(server):
    await measure(server, groups(1, num_groups=2, size=48, lengths=(2, 40)))
    await measure(server, agents(2, num_agents=16, num_turns=1))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thin", action="store_true", help="the same routing in layers that cost the GPU little")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3600, help="begin no round that would end after this")
    parser.add_argument("--exactness", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, help="where to keep the servers' logs and lakes")
    options = parser.parse_args()
    deadline, name, layers = (
        time.monotonic() + options.seconds,
        *(("thin", _THIN) if options.thin else ("30b", _QWEN3_30B_A3B)),
    )
    launch.PYTHON, os.environ["ROUTELAKE_VLLM_PATH"] = sys.executable, os.environ.get("PYTHONPATH", "")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sizes = {"head_dim": 128, "vocab_size": 1024 if options.thin else 151936, "max_position_embeddings": 32768}
        model = save_model(folder / "model", weights=False, **_ROUTING, **layers, **sizes)
        kv_bytes = _KV_TOKENS * 48 * layers["num_key_value_heads"] * 128 * 4
        routings = SETUPS + ("both",) * options.exactness
        servers = list(pool.map(lambda routing: Server(routing, model, folder, kv_bytes, stack), routings))
        print(f"up with {deadline - time.monotonic():.0f} s left", flush=True)
        await asyncio.gather(*map(warm_up, servers[:3]))
        if options.exactness:
            save(f"vllm_{name}_exactness", [await exactness(servers[3])])
        await compare(servers[:3], deadline, options.rounds, f"vllm_{name}")


if __name__ == "__main__":
    asyncio.run(main())
