"""Durations and sizes as people write them, such as 48h and 2TB."""

import math
import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

from routelake import validation
from routelake.errors import InputError

_SECONDS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_DECIMAL = {f"{letter}B": 1000**power for power, letter in enumerate(["", *"KMGTP"])}
_BYTES = {unit.lower(): size for unit, size in _DECIMAL.items()} | {"": 1}
_BYTES |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgtp", 1)}
_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?)"
_DURATION = rf"{_NUMBER} ?([wdhmsWDHS]) ?"  # M could be months
_LONGEST = 100 * 365 * 86400


def duration(name: str, value: Any, allow_zero: bool = False, needs_unit: bool = False) -> float:
    """Seconds, from a number of them, a timedelta, or a text such as 90s, 48h or 1h30m."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif not isinstance(value, str | bool):
        seconds = validation.number(name, value)
    elif re.fullmatch(f"(?:{_DURATION})+", text := str(value).strip()):
        seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in re.findall(_DURATION, text))
    elif re.fullmatch(_NUMBER, text) and not needs_unit:
        seconds = float(text)
    else:
        raise InputError(f"{name} must be a time with a unit (s, m, h, d or w), such as 48h or 1h30m, not {value!r}")
    if math.isnan(seconds) or seconds < 0 or not (seconds or allow_zero):
        raise InputError(f"{name} must be {'0 or more' if allow_zero else 'more than 0'}, not {value!r}")
    if seconds > _LONGEST:
        raise InputError(f"{name} must be at most 100 years, not {value!r}")
    return seconds


def size(name: str, value: Any) -> int:
    """Bytes, from a number of them or a text such as 2TB or 1.5GiB."""
    if isinstance(value, str):
        match = re.fullmatch(rf"{_NUMBER} ?([a-z]*)", value.strip().lower())
        if not match or match[2] not in _BYTES:
            raise InputError(
                f"{name} must be a size in B, KB, MB, GB, TB or PB (or KiB to PiB), such as 2TB, not {value!r}"
            )
        value = int(Decimal(match[1]) * _BYTES[match[2]])
    return validation.whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def duration_text(seconds: float) -> str:
    units = "dhm" if seconds > 3 * _SECONDS["d"] else "hm"
    unit = next((unit for unit in units if seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.10g}{unit}"


def size_text(nbytes: int) -> str:
    unit = next((unit for unit in reversed(_DECIMAL) if nbytes >= _DECIMAL[unit]), "B")
    return f"{nbytes / _DECIMAL[unit]:.4g}{unit}"
