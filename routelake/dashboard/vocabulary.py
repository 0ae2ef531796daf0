"""Tokens as text, where a model's tokenizer.json is on this machine. Nothing is downloaded."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from routelake.errors import InputError

_FILE = "tokenizer.json"
_MAX_SPLIT = 4  # a character has at most this many bytes, and so this many tokens


class Vocabulary:
    def __init__(self, path: Path) -> None:
        try:
            described: Any = Tokenizer.from_file(str(path))
            # From tokenizers 1.0 on, only a compiled tokenizer encodes and decodes.
            self._tokenizer = described.compile() if hasattr(described, "compile") else described
            # Some decoders drop the first token's leading space, so each token is decoded after another.
            self._lead = self._tokenizer.encode("a", add_special_tokens=False).ids
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer: {error}") from error
        self._lead_size = len(self._tokenizer.decode(self._lead, skip_special_tokens=False))

    def apart(self, token_ids: Sequence[int | None]) -> list[str | None]:
        return [self._decode([token_id]) if self._knows(token_id) else None for token_id in token_ids]

    def in_sequence(self, token_ids: Sequence[int | None]) -> list[str | None]:
        """A character that spans several tokens is shown at the last of them."""
        texts, first = self.apart(token_ids), 0
        for index, text in enumerate(texts):
            if text is None or "\ufffd" not in text or index - first >= _MAX_SPLIT:
                first = index + 1
            elif "\ufffd" not in (whole := self._decode(token_ids[first : index + 1])):
                texts[first : index + 1] = [""] * (index - first) + [whole]
                first = index + 1
        return texts

    def _knows(self, token_id: int | None) -> bool:
        return token_id is not None and self._tokenizer.id_to_token(token_id) is not None

    def _decode(self, token_ids: Sequence[int | None]) -> str:
        known = [token_id for token_id in token_ids if token_id is not None]
        return str(self._tokenizer.decode(self._lead + known, skip_special_tokens=False))[self._lead_size :]


def load(name: str) -> Vocabulary:
    """`name` is a tokenizer.json, a folder that holds one, or a model in Hugging Face's local cache."""
    with suppress(OSError, ValueError, RuntimeError):  # a name that can be neither a path nor a model
        path = Path(name).expanduser()
        for candidate in (path / _FILE, path if path.suffix == ".json" else None):
            if candidate and candidate.is_file():
                return Vocabulary(candidate)
        if isinstance(cached := try_to_load_from_cache(name, _FILE), str):
            return Vocabulary(Path(cached))
    raise InputError(f"there is no readable {_FILE} at {name}, nor in Hugging Face's cache under that name")


@lru_cache(16)
def of_model(model: str | None) -> Vocabulary | None:
    with suppress(InputError):
        return load(model) if model else None
    return None
