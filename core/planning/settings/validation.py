"""Validates values as operators type them, and converts them into `Settings`."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from os import PathLike
from typing import Any

import msgspec

from core.errors import UsageError
from core.planning.settings.fields import LIST_SETTINGS, SettingInfo, Settings, setting_infos
from core.planning.settings.flags import flag
from core.planning.wording import suggestion

_TOKEN_COUNTS = ("context_length", "max_total_tokens", "chunked_prefill_size")
_FRACTIONS = (
    "mem_fraction_static",
    "swa_full_tokens_ratio",
    "mamba_full_memory_ratio",
    "hicache_ratio",
    "hicache_size",
    "drain_timeout",
    "request_read_timeout",
)
_NUMBERS = {"int": ("a whole number", "4096"), "float": ("a number", "0.85")}
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def make_settings(values: Mapping[str, Any], options: Mapping[str, str], hint: str = "") -> Settings:
    """Validate and convert values, given as Python objects or as text, into `Settings`.

    Raises `UsageError` for a bad name or value. `hint` is appended to the message about an unknown name.
    """
    infos = setting_infos()
    converted, complaints = {}, []
    for name, value in values.items():
        if name not in infos:
            raise UsageError(f"there is no setting {name}{suggestion(name, infos)}{hint}")
        if isinstance(value, str) and re.search(r"://[^/\s]*@", value):
            raise UsageError(f"{flag(name)} takes no URL, and this one holds credentials")
        try:
            converted[name] = _convert(name, value, infos[name])
        except (ValueError, RecursionError) as error:
            complaints.append(f"{flag(name)} cannot be {value!r}: {error}")
    if complaints:
        raise UsageError("; ".join(complaints))
    return Settings(**converted, options=dict(options))


def _convert(name: str, value: Any, info: SettingInfo) -> Any:
    if name in LIST_SETTINGS:
        value = _words(value)
    if isinstance(value, str):
        if info.choices and (value := value.lower()) not in info.choices:
            raise ValueError(f"it takes {', '.join(info.choices)}{suggestion(value, info.choices)}")
        if isinstance(info.default, dict):
            value = msgspec.json.decode(value)
        elif name in _TOKEN_COUNTS:
            value = _without_suffix(value)
        elif name == "dist_init_addr":
            value = _host_and_port(value)
        elif name in _FRACTIONS and value.startswith("."):
            value = f"0{value}"
    try:
        converted = msgspec.convert(value, info.type, strict=False)
    except msgspec.ValidationError as error:
        if not (number := re.match(r"Expected `(int|float)[^`]*`( [<>]=? \S+)?", str(error))):
            raise
        wanted, example = _NUMBERS[number[1]]
        raise ValueError(f"it takes {wanted}{number[2] or f', written as in {example}'}") from error
    if name == "chunked_prefill_size" and converted == 0:
        raise ValueError("it takes a positive size, or -1 for a whole context in one step")
    return tuple(map(_origin, converted)) if name == "cors_allowed_origins" else converted


def _words(value: Any) -> Any:
    """Spell a list setting's Python value as the words of its flag. A mapping is one from names to paths."""
    if isinstance(value, Mapping):
        value = [{"lora_name": name, "lora_path": path} for name, path in value.items()]
    if isinstance(value, str | PathLike):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    return [json.dumps(each, default=str) if isinstance(each, dict) else str(each) for each in value]


def _without_suffix(text: str) -> int | str:
    """Expand a token count such as `32k` or `1Mi` into an integer. Other text is left for msgspec to convert."""
    text = re.sub(r"(?<=\d)_(?=\d)", "", text)  # Python and YAML both read 100_000.
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([a-zA-Z]+)", text.strip())):
        return text
    if parts[2] not in _SUFFIXES:
        raise ValueError("a size may end in k, M or G, for powers of 1000, or in Ki, Mi or Gi, for powers of 1024")
    return int(Decimal(parts[1]) * _SUFFIXES[parts[2]])


def _host_and_port(given: str) -> str:
    address = given.strip().removeprefix("tcp://")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("it takes HOST:PORT")
    return address


def _origin(given: str) -> str:
    """Spell an origin as a browser sends it: in lower case, with no final slash and no default port."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:]+])(:\d{1,5})?", origin):
        raise ValueError("it takes * or origins such as https://example.com:8443, with no path, and spaces between")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
