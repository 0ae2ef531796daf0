"""Loading a transformers model for a command."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from routelake.errors import InputError, needs_extra


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


ModelName = Annotated[str, typer.Option("--model", help="A model's name on Hugging Face, or its folder.")]
DtypeOption = Annotated[Dtype, typer.Option(help="auto is the model's own on a GPU, and float32 on a CPU.")]
DeviceOption = Annotated[str | None, typer.Option(help="A torch device. The default is cuda where there is one.")]


def load_model(name: str, dtype: Dtype = Dtype.AUTO, device: str | None = None) -> Any:
    with needs_extra("transformers"):
        import torch
        import transformers

    try:
        place = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {device!r}: {_first_line(error)}") from error
    if dtype is Dtype.AUTO and place.type == "cpu":
        dtype = Dtype.FLOAT32  # most CPUs run bfloat16 many times slower
    if not sys.stderr.isatty():  # a person sees how far a download has come, and a log stays clean
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return _load(transformers.AutoModelForCausalLM, "model", name, dtype=dtype.value).to(place).eval()


def load_tokenizer(name: str) -> Any:
    with needs_extra("transformers"):
        import transformers

    tokenizer = _load(
        transformers.AutoTokenizer, "tokenizer", name, padding_side="left", clean_up_tokenization_spaces=False
    )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _load(auto_class: Any, what: str, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise InputError(f"cannot load the {what} {name}: there is no such folder")
    try:
        return auto_class.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the {what} {name}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0]
