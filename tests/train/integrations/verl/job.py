"""verl's own entry point, on a Ray cluster that reaches nothing outside this machine: python -m ...job OVERRIDES"""

import runpy
from unittest import mock

if __name__ == "__main__":
    # Even when it is off, Ray's dashboard asks the clouds' metadata addresses where it runs. So it is not started.
    with mock.patch("ray._private.node.Node.start_api_server"):
        runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
