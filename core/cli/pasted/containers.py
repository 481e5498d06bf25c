"""Reads the command and environment of each container in a compose file or a Kubernetes manifest."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from core.cli.pasted.copying import with_joined_lines
from core.cli.pasted.launch import UNKNOWN
from core.errors import UsageError

_KEYS = ("entrypoint", "command", "args")
"""The keys whose values are joined into a container's command. Compose has the first two, and Kubernetes the last."""
_KEY = re.compile(rf"""(?m)^[ ]*(?:- +)?"?(?:{"|".join(_KEYS)})"?:(?:\s|$)""")
_COMPOSE_VARIABLE = re.compile(r"\$(\$)|\$\{\w+:?-([^{}]*)\}|\$\w+|\$\{[^}]*\}")
_KUBERNETES_VARIABLE = re.compile(r"\$(\$)|\$\((\w+)\)")


@dataclass(frozen=True, slots=True)
class Container:
    """A container's command, as arguments, and its environment."""

    words: list[str]
    environment: dict[str, str]


def read_containers(text: str) -> list[Container]:
    """Return the containers that have a command, in the order of the text. There are none in a shell script."""
    if not _KEY.search(text):
        return []
    try:
        return [_container(each) for each in _mappings(list(yaml.safe_load_all(text))) if each.keys() & set(_KEYS)]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = error.problem if isinstance(error, yaml.MarkedYAMLError) else error  # The marks would quote secrets.
        raise UsageError(f"--command looks like a compose file or a manifest, but cannot be read: {cause}") from None


def _mappings(documents: list[Any]) -> Iterator[Mapping[Any, Any]]:
    """Yield every mapping once, however many aliases it has. Compose's `x-` templates are not containers."""
    waiting, seen = [documents], set()
    while waiting:
        node: Any = waiting.pop()
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, dict):
                yield node
                node = [each for key, each in node.items() if not str(key).startswith("x-")]
            waiting += reversed(node)


def _container(fields: Mapping[Any, Any]) -> Container:
    is_kubernetes = "name" in fields or "args" in fields
    environment: dict[str, str] = {}

    def filled(scalar: object) -> str:
        """Interpolate as Kubernetes does, from `env`, or as compose does, from an environment that is unknown here."""
        if isinstance(scalar, dict | list):
            raise ValueError("a command or a variable holds a list or a mapping, where text belongs")
        text = UNKNOWN if scalar is None else str(scalar).lower() if isinstance(scalar, bool) else str(scalar)
        if is_kubernetes:
            return _KUBERNETES_VARIABLE.sub(lambda found: found[1] or environment.get(found[2], found[0]), text)
        return _COMPOSE_VARIABLE.sub(lambda found: found[1] or (UNKNOWN if found[2] is None else found[2]), text)

    for name, scalar in _variables(fields.get("env") or fields.get("environment")):
        environment[name] = filled(scalar)
    words: list[str] = []
    for part in filter(None, map(fields.get, _KEYS)):
        if isinstance(part, list):
            words += map(filled, part)
        else:
            words += shlex.split(with_joined_lines(filled(part)).replace("\\\n", ""))
    return Container(words, environment)


def _variables(declared: object) -> Iterator[tuple[str, object]]:
    """Yield each variable's name and value. The value is None if it comes from the host or from a secret."""
    for each in declared.items() if isinstance(declared, dict) else declared if isinstance(declared, list) else ():
        if isinstance(each, dict):
            yield str(each.get("name")), each.get("value")
        elif isinstance(each, tuple):
            yield str(each[0]), each[1]
        else:
            name, equals, text = str(each).partition("=")
            yield name, text if equals else None
