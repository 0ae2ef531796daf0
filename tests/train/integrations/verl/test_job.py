"""Whole jobs of verl's default trainer on a CPU, with Ray, TransferQueue, vLLM and FSDP."""

import json
import shutil
from functools import cached_property

import numpy as np
import pytest

import routelake
from tests.train.integrations.verl import launch, witness

pytestmark = launch.LIVE

MOE_LAYERS = [0, 2, 3]
NAMES = ["replayed_share", "router_mismatch", "k3_kl", "extreme_share", "max_vio", "wait_seconds", "missing_tokens"]


class Finished:
    def __init__(self, folder):
        self.folder = folder
        self.run = routelake.Lake(folder / "lake").run("grpo")

    @classmethod
    def start(cls, folder, **more):
        if not (folder / "model").exists():
            launch.prepare(folder)
        option = {"+routelake.lake": folder / "lake", "+routelake.rollup_labels": "[ability]", "trainer.save_freq": 1}
        status, log = launch.run("job", launch.overrides(folder, **option | more), folder)
        assert status == 0, log[-8000:]
        return cls(folder)

    def sql(self, query):
        return routelake.connect(self.folder / "lake").sql(query).fetchall()

    @cached_property
    def logged(self):
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["data"] for line in lines}

    @cached_property
    def replies(self):
        return [reply for process in witness.read(self.folder / "witness", "reply") for reply in process]

    @cached_property
    def chosen(self):
        """By prefix, the rows that vLLM's own capture gave for it. One that was computed twice may have two."""
        rows = {}
        for reply in self.replies:
            for at, row in enumerate(reply["experts"]):
                rows.setdefault(tuple(reply["tokens"][: at + 1]), []).append(row[MOE_LAYERS])
        return rows

    def passes(self, **wanted):
        notes = [note for process in witness.read(self.folder / "witness", "layer") for note in process]
        return [note for note in notes if wanted.items() <= note.items()]

    def check_replay(self):
        for stage in ({"training": False}, {"training": True, "again": False}, {"training": True, "again": True}):
            counts = witness.compare(self.passes(model="actor", **stage), self.chosen)
            assert counts.changed > 0 and counts.forced > 5 * counts.native > 0, stage


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Finished.start(tmp_path_factory.mktemp("job"))


def test_the_old_logprobs_the_update_and_its_recomputation_use_the_experts_that_vllm_chose(job):
    job.check_replay()


def test_the_reference_policy_routes_natively(job):
    assert witness.compare(job.passes(model="reference"), {}).native > 1000


def test_each_rollout_has_its_step_policy_version_group_and_reward(job):
    routings = job.run.get_many(job.run.request_ids())
    rewarded = [routing for routing in routings if routing.annotations]
    # A step has three samples of three prompts. The scripted loop makes three requests, and trains on two.
    assert (len(routings), len(rewarded)) == (2 * 3 * (1 + 1 + 3), 2 * 3 * (1 + 1 + 2))
    assert job.sql(
        "SELECT step, count(DISTINCT group_id), count(DISTINCT episode) FROM requests GROUP BY 1 ORDER BY 1"
    ) == [
        (1, 3, 9),
        (2, 3, 9),
    ]
    for routing in routings:
        assert routing.complete and routing.valid[:-1].all()
        assert set(routing.policy_version[routing.valid]) == {routing.step - 1}
        assert routing.labels["data_source"] == "train"  # validation is not recorded
        assert routing.labels["ability"] == f"{routing.labels['agent_name']} skills"
    dumped = [
        json.loads(line) for path in (job.folder / "rollouts").iterdir() for line in path.read_text().splitlines()
    ]
    scores = sorted(
        (row["uid"].rpartition("_")[0], row["step"], row["score"]) for row in dumped if row["uid"][:3] != "pad"
    )
    assert scores == sorted(
        (each.request_id.rsplit("-", 2)[0], each.step, each.annotations["reward"]) for each in rewarded
    )


def test_a_tool_loop_is_one_request_of_several_turns(job):
    routings = [each for each in job.run.get_many(job.run.request_ids()) if each.labels["agent_name"] == "tool_agent"]
    turns = [np.count_nonzero(np.diff(each.sampled.astype(int)) == 1) for each in routings]
    assert max(turns) > 1 and turns == [len(job.run.segments(each.request_id)) for each in routings]
    assert any(len(each.valid) - each.sampled.argmax() > launch.RESPONSE_LENGTH for each in routings)  # verl cut it


def test_the_metrics_reach_verls_logger_and_the_lake(job):
    stored = {(step, name): value for step, name, value in job.sql("SELECT step, name, value FROM step_metrics")}
    for step, logged in job.logged.items():
        for name in (f"routelake/{name}" for name in NAMES):
            assert logged[name] == pytest.approx(stored[step, name])
        assert 0.9 < logged["routelake/replayed_share"] < 1 and logged["routelake/missing_tokens"] == 0
        assert 0 < logged["routelake/router_mismatch"] < 0.3
        assert 0 < logged["routelake/k3_kl"] < 0.01  # so each step's weights reached the engine
    assert list(job.logged) == [1, 2]


@pytest.mark.live_full
def test_a_resumed_job_rewinds_its_run_and_one_that_measures_routes_natively(job, tmp_path):
    folder = shutil.copytree(job.folder, tmp_path / "job", ignore=shutil.ignore_patterns("witness", "spool"))
    resume = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": folder / "checkpoints/global_step_1"}
    resumed = Finished.start(folder, **resume, **{"+routelake.mode": "measure"})
    assert resumed.sql("SELECT step, attempt, count(*) FROM requests GROUP BY ALL ORDER BY 1") == [
        (1, 0, 15),
        (2, 1, 15),
    ]
    shares = resumed.sql("SELECT attempt, value > 0 FROM step_metrics WHERE name LIKE '%replayed_share' ORDER BY step")
    assert shares == [(0, True), (1, False)]
    assert witness.compare(resumed.passes(model="actor"), {}).native > 1000
    assert resumed.logged[2]["routelake/router_mismatch"] > 0


@pytest.mark.live_full
def test_an_asynchronous_job_on_two_workers_replays_too(tmp_path):
    options = {"trainer.v1.trainer_mode": "colocate_async", "trainer.n_gpus_per_node": 2}
    job = Finished.start(tmp_path, **options, **{"actor_rollout_ref.rollout.n": 2, "trainer.test_freq": -1})
    job.check_replay()
    assert [logged["routelake/missing_tokens"] for logged in job.logged.values()] == [0, 0]
