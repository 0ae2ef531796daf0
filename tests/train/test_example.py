import subprocess
import sys
from pathlib import Path

import routelake

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


def test_the_grpo_example_trains_on_rollouts_from_another_process(tmp_path):
    ended = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path / "lake", "--steps", "3"], capture_output=True, text=True, timeout=600
    )
    assert ended.returncode == 0, ended.stderr
    assert "step   2: reward" in ended.stdout
    rows = routelake.connect(tmp_path / "lake").sql(
        "SELECT step, policy_version, count(annotations['reward']), min(routed_tokens) FROM requests "
        "GROUP BY ALL ORDER BY step"
    )
    assert rows.fetchall() == [(0, 0, 256, 6), (1, 0, 256, 6), (2, 1, 256, 6)]
