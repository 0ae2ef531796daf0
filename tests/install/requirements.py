"""What routelake declares that it needs, and uv, which installs and resolves it."""

import os
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def declared(extra=None):
    return PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])


def uv(*arguments, stdin=None):
    settings = {"UV_NO_CONFIG": "1", "UV_NO_BUILD": "1", "UV_PYTHON_DOWNLOADS": "never"}
    ended = subprocess.run(
        ["uv", "--quiet", *arguments], input=stdin, env=os.environ | settings, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(ended.stderr)
    return ended.stdout
