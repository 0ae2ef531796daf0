"""`routelake demo`."""

import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from routelake.cli.options.model import ModelName, load_model, load_tokenizer
from routelake.cli.output.heatmap import print_heatmap
from routelake.cli.output.terminal import console, note, print_table, progress_of, visible
from routelake.errors import NotFoundError
from routelake.lake.lake import Lake
from routelake.lake.routing import Routing
from routelake.lake.run import Run
from routelake.query import connect
from routelake.rollouts import staged
from routelake.rollouts.prompts import Prompt

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUN, TRAINER_RUN, STAGED_RUN = "demo", "demo-trainer", "demo-staged"

_PROMPTS = [
    Prompt("What is 17 times 23? Show the steps.", {"domain": "math"}),
    Prompt("Why is the square root of 2 irrational?", {"domain": "math"}),
    Prompt("Write a Python function that reverses a list.", {"domain": "code"}),
    Prompt("Write SQL that finds duplicate emails.", {"domain": "code"}),
    Prompt("Describe a harbour at dawn.", {"domain": "prose"}),
    Prompt("Begin a story about a lost map.", {"domain": "prose"}),
    Prompt("Pourquoi le ciel est-il bleu ?", {"domain": "multilingual"}),
    Prompt("Wie backt man Brot?", {"domain": "multilingual"}),
]
_UNBALANCED = """SELECT layer, round(max_vio, 2) AS max_vio, round(cv, 2) AS cv, dead_experts
FROM layer_balance WHERE run = $run AND step = $step ORDER BY max_vio DESC, cv DESC LIMIT 5"""

_BY_DOMAIN = (
    "SELECT labels['domain'] AS domain, expert, sum(tokens) AS tokens FROM expert_load "
    "WHERE run = 'demo' AND layer = 12 AND phase = 'response' GROUP BY ALL ORDER BY tokens DESC LIMIT 8"
)
_MISMATCH = "SELECT layer, 1 - same_set FROM compare_layers($run, $trainer, first_step := $step)"


def demo(
    lake: Annotated[str, typer.Argument(metavar="[LAKE]", help="A folder or s3://bucket/prefix.")] = "demo-lake",
    model: ModelName = MODEL,
) -> None:
    """Sample from a real MoE, record its routing, replay it, and read it back by key and by SQL."""
    opened = Lake(lake)
    with connect(opened) as connection:  # each time the demo runs, it adds a step
        [(step,)] = connection.execute(
            "SELECT coalesce(max(step) + 1, 0) FROM requests WHERE run = ?", [RUN]
        ).fetchall()

    _heading(f"Loading {model}" + (" (2.7 GB to download, once)" if model == MODEL else ""))
    network, tokenizer = load_model(model), load_tokenizer(model)  # first, since it names a missing extra
    from routelake.models.moe import ranks_slots
    from routelake.rollouts.sampling import Sampling, open_run, record_rollouts

    run = open_run(opened, RUN, network, model, _PROMPTS, note)
    console().print(str(run.shape))

    _heading(f"Recording rollouts into {opened.url}")
    sampling = Sampling(samples=2, max_new_tokens=24, seed=step, step=step, policy_version=0)
    with progress_of("Sampling tokens", len(_PROMPTS) * sampling.samples * sampling.max_new_tokens) as report:
        request_ids = record_rollouts(run, network, tokenizer, _PROMPTS, sampling, report)

    _heading(f"One request by key: run.get({request_ids[0]!r})")
    _show_request(run.get(request_ids[0]), tokenizer)

    _heading("Replay: a trainer whose activations are rounded to bfloat16, against these rollouts")
    trainer = opened.create_run(
        TRAINER_RUN,
        run.shape,
        ranked=ranks_slots(network),
        rollup_labels=run.rollup_labels,
        model=model,
        metadata={"audit_of": RUN},
    )
    _show_replay(network, run.get_many(request_ids[::4]), trainer)
    console().print("The KL of so few tokens is noisy: either row can come out lower. Audit more rollouts to judge.")
    mismatch = _log_mismatch(opened, run, step)
    try:
        opened.run(STAGED_RUN)
    except NotFoundError:
        staged.write_job(opened, STAGED_RUN, run, run.get_many(request_ids), mismatch)

    with connect(opened) as connection:
        _heading("Expert load, from SQL")
        print_heatmap(connection, RUN)
        _heading("The most unbalanced layers")
        result = connection.sql(_UNBALANCED, params={"run": RUN, "step": step})
        print_table(result.columns, result.fetchall())

    _heading("In the dashboard")
    console().print(
        f"Run {RUN!r} has these rollouts, and {TRAINER_RUN!r} the trainer's routing: Compare shows where they differ.\n"
        f"Run {STAGED_RUN!r} is a made-up job over the same routing, with a collapse and a restart. Follow its alerts."
    )

    _heading("Try next")
    command, url = _own_command(), shlex.quote(lake)
    for line in (
        f"{command} dashboard {url}",
        f"{command} runs {url}",
        f'{command} sql {url} "{_BY_DOMAIN}"',
        f'{command} sql {url} "FROM routing LIMIT 16"',
        f"{command} audit {url} --run {RUN} --model {shlex.quote(model)} --dtype bfloat16",
        f"{command} record {url} --run mine --model {shlex.quote(model)} --prompts YOUR_PROMPTS.csv",
    ):
        print(visible(f"  {line}"))


def _heading(text: str) -> None:
    console().print("\n" + visible(text), style="bold")


def _show_request(routing: Routing, tokenizer: Any) -> None:
    reply = tokenizer.decode(routing.token_ids[routing.sampled])
    console().print(f"experts {list(routing.experts.shape)} {routing.experts.dtype}; reply: {reply!r}")
    first, middle = int(routing.sampled.argmax()), len(routing.layers) // 2
    print_table(
        ["position", "token", "logprob", f"experts at layer {routing.layers[middle]}"],
        [
            (
                row,
                repr(tokenizer.decode(routing.token_ids[row : row + 1])),
                round(float(routing.logprobs[row]), 3),
                routing.experts[row, middle].tolist(),
            )
            for row in range(first, min(first + 4, len(routing.valid)))
            if routing.valid[row]
        ],
    )


def _show_replay(network: Any, routings: list[Routing], trainer: Run) -> None:
    """Rounding gives a bfloat16 trainer's errors at the speed of float32, which most CPUs run many times faster."""
    from routelake.cli.commands.audit import show_audit
    from routelake.train import collate

    def rounded(module: Any, args: Any, output: Any) -> Any:
        return output.bfloat16().to(output.dtype) if hasattr(output, "bfloat16") else output

    with ExitStack() as stack:
        for module in network.modules():
            stack.enter_context(module.register_forward_hook(rounded))
        writer = stack.enter_context(trainer.writer(source="demo in bfloat16"))
        show_audit(network, [collate(routings)], 1, writer=writer)


def _log_mismatch(lake: Lake, run: Run, step: int) -> dict[int, float]:
    """Log by layer how often the trainer's routers chose other experts, as a training job does."""
    with connect(lake) as connection:
        mismatch = dict(connection.execute(_MISMATCH, {"run": RUN, "trainer": TRAINER_RUN, "step": step}).fetchall())
    if run.format_version > 1:  # an earlier release's demo may have begun the run
        with run.writer() as writer:
            writer.log(step, **staged.mismatch_metrics(mismatch))
    return mismatch


def _own_command() -> str:
    """How to run us again: `make demo` leaves its environment off the PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "routelake")
    if shutil.which("routelake") or not os.path.exists(script):
        return "routelake"
    return shlex.quote(min(script, os.path.relpath(script), key=len))
