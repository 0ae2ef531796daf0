"""`routelake audit`."""

import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from routelake import validation
from routelake.cli.options.filters import StepRange, step_range
from routelake.cli.options.lake import LakeUrl, RunName
from routelake.cli.options.model import DeviceOption, Dtype, DtypeOption, ModelName, load_model
from routelake.cli.output.terminal import note, print_table, progress_bar, visible
from routelake.errors import InputError, NotFoundError, needs_extra
from routelake.lake.lake import Lake
from routelake.lake.run import Run

if TYPE_CHECKING:
    from routelake.train import Batch

THRESHOLD = 2.0

_COMPARISON = (
    "SELECT layer, avg((own.expert IS NULL)::INT) AS differing_slots FROM (FROM routing WHERE run = {}) AS rollout "
    "SEMI JOIN (FROM requests WHERE run = {}) USING (request_id) "
    "LEFT JOIN (FROM routing WHERE run = {}) AS own USING (request_id, position, layer, expert) "
    "GROUP BY layer ORDER BY layer"
)


def audit(
    lake: LakeUrl,
    run: RunName,
    model: ModelName,
    dtype: DtypeOption = Dtype.AUTO,
    device: DeviceOption = None,
    steps: StepRange = None,
    where: Annotated[str | None, typer.Option(help="SQL over the columns of the requests view.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many requests.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in a forward pass.")] = 4,
    threshold: Annotated[float, typer.Option(min=1, help="The probability ratio that counts as extreme.")] = THRESHOLD,
    into: Annotated[str | None, typer.Option(help="The run for the trainer's routing: RUN-trainer by default.")] = None,
) -> None:
    """Run a trainer's forward pass over rollouts, with and without replay, and show how far it is from them."""
    # What can fail quickly fails before the model loads.
    opened = Lake(lake)
    source = opened.run(run)
    into = f"{run}-trainer" if into is None else validation.text("--into", into)
    _check_sibling(opened, into, source, model)

    with needs_extra("transformers"):
        from routelake.train import RoutingDataset

    dataset = RoutingDataset(source, batch_size, steps=step_range(steps), where=where, rank=0, world_size=1)
    request_ids = dataset.request_ids[:limit]
    if limit:
        dataset = RoutingDataset(source, batch_size, request_ids=request_ids, rank=0, world_size=1)
    network = load_model(model, dtype, device)

    from routelake.models.moe import model_shape, ranks_slots

    if (shape := model_shape(network)) != source.shape:
        raise InputError(f"the model has {shape}, but run {run!r} has {source.shape}")
    sibling = opened.create_run(
        into,
        shape,
        ranked=ranks_slots(network),
        rollup_labels=source.rollup_labels,
        model=model,
        metadata={"audit_of": run},
    )
    if replaced := sibling.delete(request_ids):  # or the earlier audit's rows would win
        note(f"Replacing {replaced} requests of an earlier audit in run {into!r}.")
    with sibling.writer(source=f"audit in {str(network.dtype).removeprefix('torch.')}") as writer:
        show_audit(network, dataset, len(dataset), threshold, writer)
    ours, theirs = (_literal(name) for name in (run, into))
    query = _COMPARISON.format(ours, theirs, theirs)
    quoted = shlex.quote(query) if set(query) & set('"$`\\!') else f'"{query}"'
    print(visible(f"The trainer's own routing of {len(request_ids)} requests is in run {into!r}. To compare by layer:"))
    print(visible(f"  routelake sql {shlex.quote(lake)} {quoted}"))


def show_audit(
    network: Any, batches: Iterable["Batch"], num_batches: int, threshold: float = THRESHOLD, writer: Any = None
) -> None:
    from routelake.train.replaying.audit import Gap, audit_batch

    native = replayed = Gap()
    with progress_bar() as bar:
        for batch in bar.track(batches, num_batches, description="Trainer passes"):
            without, with_replay = audit_batch(network, batch, threshold, writer)
            native, replayed = native + without, replayed + with_replay
    print_table(
        ["trainer pass", "k3 KL", f"extreme tokens (ratio > {threshold:g})", "routers differ", "tokens differ"],
        [
            (
                name,
                f"{gap.k3 / gap.tokens:.2e}" if gap.tokens else "unknown",
                f"{gap.extreme / gap.tokens:.2%}" if gap.tokens else "unknown",
                f"{gap.routing.router_share:.2%}",
                f"{gap.routing.token_share:.2%}",
            )
            for name, gap in (("native routing", native), ("with replay", replayed))
        ],
    )
    print(f"Over {native.tokens:,} sampled tokens with a log-probability, and {native.routing.tokens:,} with routing.")
    if not native.tokens:
        note("KL needs the rollouts' logprobs and prompt_tokens, which these requests were stored without.")


def _check_sibling(lake: Lake, name: str, source: Run, model: str) -> None:
    try:
        existing = lake.run(name)
    except NotFoundError:
        return
    if existing.metadata.get("audit_of") != source.name:
        raise InputError(f"run {name!r} exists and is not an audit of {source.name!r}: name another with --into")
    if existing.model != model:
        raise InputError(f"run {name!r} holds an audit with the model {existing.model}: name another with --into")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
