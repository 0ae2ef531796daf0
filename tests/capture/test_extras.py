"""The recorder where torch or Triton is not installed."""

import subprocess
import sys

WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
import routelake
try:
    from routelake.capture import Recorder, Request
except routelake.RouteLakeError as error:
    sys.exit(print(error))
import torch
run = routelake.Lake(sys.argv[2]).create_run("run", routelake.ModelShape(1, 4, 1))
recorder = Recorder(run.writer(), num_blocks=1, page_size=4, device="cpu")
with recorder.step(torch.tensor([0]), torch.tensor([7]), torch.tensor([0])):
    recorder.route(0, torch.tensor([[3]]))
recorder.finish([Request("a", [7, 8], [0])])
recorder.flush()
recorder.finish([Request("b", [7, 8], [0])])
print("transformers" in sys.modules)
"""


def run_without(package, lake):
    command = [sys.executable, "-c", WITHOUT, package, lake.url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_without_torch_one_line_names_the_extra(lake):
    (line,) = run_without("torch", lake).splitlines()
    assert line.startswith("torch is not installed: install routelake with its 'transformers' extra")


def test_without_triton_a_cpu_records_and_a_recorder_that_is_never_closed_loses_nothing(lake):
    assert run_without("triton", lake) == "False\n"
    assert [routing.experts[0].tolist() for routing in lake.run("run").get_many(["a", "b"])] == [[[3]]] * 2
