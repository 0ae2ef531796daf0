"""routelake can be added to an engine's or a trainer's environment without moving any package in it.

Only metadata is read: nothing is installed.
"""

import pytest

from tests.install.requirements import uv

pytestmark = pytest.mark.peers

PEERS = {
    "vllm-0.36": ["vllm==0.36.0"],
    "vllm-0.35": ["vllm==0.35.0"],
    "vllm-0.30": ["vllm==0.30.0"],
    "sglang": ["sglang==1.0.1"],
    "verl": ["verl[vllm]==0.9.1"],
    "trl": ["trl[vllm]==1.20.0"],
    "skyrl": ["skyrl[fsdp]==0.5.0"],
    # NeMo-RL is not released on PyPI. These are its requirements of August 2026 that reach any of ours.
    "nemo-rl": [
        "torch==2.11.0",
        "transformers>=5.5.0,<5.9.0",
        "vllm==0.25.1",
        "ray[default]>=2.55.1",
        "datasets>=4.0.0",
        "mlflow>=3.13.0",
        "numpy>=2.1.0",
    ],
}
# Compiled parts of SGLang and SkyRL that are left out, since an index may have no wheel for them to read metadata from.
NO_WHEEL = [
    *("causal-conv1d", "flash-attn", "flashinfer-cubin", "nccl-extensions", "sglang-kernel", "tml-renderers"),
    *(f"sgl-{name}" for name in ("deep-ep", "deep-gemm", "deepseek-recipe", "fa3", "flash-mla")),
    *(f"flashinfer-jit-cache{gpu}" for gpu in ("", "-sm80", "-sm89", "-sm90a", "-sm100a", "-sm103a", "-sm120f")),
]


@pytest.mark.parametrize("peer", PEERS)
def test_every_extra_resolves_beside(peer, wheel, tmp_path):
    (tmp_path / "no-wheel.txt").write_text("\n".join(NO_WHEEL))

    def resolve(requirements):
        target = "--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39"
        options = "--no-header", "--no-annotate", "--excludes", tmp_path / "no-wheel.txt"
        return uv("pip", "compile", "-", *target, *options, stdin="\n".join(requirements)).splitlines()

    try:
        theirs = resolve(PEERS[peer])
    except RuntimeError as error:
        pytest.skip(f"{peer} does not resolve by itself: {error}")
    assert set(resolve([*theirs, f"routelake[all] @ {wheel.as_uri()}"])) > set(theirs)
