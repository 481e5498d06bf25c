"""Typed access to a model's config, with errors that name the invalid field."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from core.errors import CheckpointError

LARGEST = 1e30
"""An upper bound on floats in a config, needed because Python's JSON parser accepts `Infinity`."""
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
"""The type of a config field that counts something: an integer above 0."""
Positive = Annotated[float, msgspec.Meta(gt=0, le=LARGEST)]
"""The type of a config field that is a finite number above 0."""
_MAXIMUMS = {
    "num_hidden_layers": 1024,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2**14),
}
"""Upper bounds on layer and expert counts. Planning iterates over these, so a mistyped huge value would hang it."""


class Config:
    """Typed access to a model's config. A null counts as a missing field."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json: ") -> None:
        self.values = values
        self.asked: set[str] = set()
        """The keys that have been looked up, present or not: those that the model uses."""
        self.sections: dict[str, Config] = {}
        """The nested objects that have been read through `section`, by key."""
        self._where = where
        self._outermost = self

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a field converted to the type `kind`, or `default` if it is missing. Raises `CheckpointError`."""
        self.asked.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        try:
            converted = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.error(key, f"is {json.dumps(value)}: {error}") from error
        if key in _MAXIMUMS and converted > _MAXIMUMS[key]:
            raise self.error(key, f"is {converted}, and {_MAXIMUMS[key]} is the most")
        return converted

    def require(self, key: str, kind: Any) -> Any:
        """Return a field converted to the type `kind`. Raises `CheckpointError` if it is missing or invalid."""
        value = self.get(key, kind)
        if value is None:
            raise self.error(key, "is missing")
        return value

    def require_value(self, key: str, only: object) -> None:
        """Raise `CheckpointError` if a field is present with any value but `only`, the one that a family implements."""
        if (value := self.get(key, type(only), only)) != only:
            raise self.error(key, f"is {value!r}; {self._outermost.architecture} is supported only with {only!r}")

    @property
    def architecture(self) -> str:
        """The first of the config's `architectures`, such as `LlamaForCausalLM`."""
        names: list[str] = self.require("architectures", Annotated[list[str], msgspec.Meta(min_length=1)])
        return names[0]

    def section(self, key: str) -> "Config":
        """Return a nested object as its own `Config`, which is empty if the key is missing."""
        nested = Config(self.get(key, dict[str, Any], {}), f"{self._where}{key}.")
        nested._outermost = self._outermost
        return self.sections.setdefault(key, nested)

    def error(self, key: str, problem: str) -> CheckpointError:
        """Return the error to raise for a field, such as `error("hidden_act", "must be silu")`."""
        return CheckpointError(f"{self._where}{key} {problem}")
