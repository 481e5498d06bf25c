"""Splits a command line into flags and their values, resolving aliases and abbreviations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from core.cli.flags.abbreviations import released_spellings
from core.cli.flags.sglang_flags import SGLANG_ONLY_FLAGS, SGLangOnlyFlag, family_of
from core.errors import UsageError
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import flags_of_absent_plugins
from core.planning.settings import COMMAND_FLAGS, KEY_VARIABLES, LIST_SETTINGS, flag, setting_infos
from core.planning.wording import some, suggestion

GRAPH_SIZES = "cuda_graph_bs"
_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)(?:=(.*))?", re.DOTALL)
# Matches a flag damaged by a word processor's dashes, by quotes around it and its value, or by a space after a line's
# backslash.
_MANGLED = re.compile(r"\s*[-\u2010-\u2015\u2212]+[a-zA-Z][\w-]*|\s+$")
_VLLM_EQUIVALENTS = {
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": "--chunked-prefill-size",
    "--enforce-eager": "--disable-cuda-graph",
}
"""Common vLLM flags and their equivalents here. Suggesting the nearest spelling would give a different flag."""
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


@dataclass(frozen=True, slots=True)
class FlagSpec:
    """A flag that the parser recognises: its name, how many values it takes, and who defines it."""

    name: str
    """The flag's canonical name in snake case, whichever alias or abbreviation was typed."""
    takes: Literal["nothing", "one", "any"]
    sglang_only: SGLangOnlyFlag | None = None
    of_plugin: bool = False


@dataclass(frozen=True, slots=True)
class GivenFlag:
    """One occurrence of a flag, with the values that were given for it."""

    flag: FlagSpec
    values: tuple[str, ...] = ()

    @property
    def is_on(self) -> bool:
        """Whether a switch is on. A config file or `--flag=false` can give a switch an explicit value."""
        if self.values and (len(self.values) > 1 or self.values[0].lower() not in _BOOLEANS):
            raise UsageError(f"{flag(self.flag.name)} is a switch, and takes no value but true or false")
        return not self.values or _BOOLEANS[self.values[0].lower()]


class FlagParser:
    """Parses the flags of `serve`, `plan` and `tune`: core's own, the plugins', and those that only SGLang has."""

    def __init__(self, registry: Registry) -> None:
        own = {flag(name): FlagSpec(name, "one" if each.value else "nothing") for name, each in COMMAND_FLAGS.items()}
        for name, info in setting_infos().items():
            known = FlagSpec(name, "nothing" if info.default is False else "any" if name in LIST_SETTINGS else "one")
            own |= dict.fromkeys([flag(name), *info.help.aliases], known)
        own |= {flag(name): FlagSpec(name, "one", of_plugin=True) for name in flags_of_absent_plugins(registry)}
        for name, each in registry.flags.items():
            own |= dict.fromkeys(map(flag, [name, *each.aliases]), FlagSpec(name, "one", of_plugin=True))
        own |= dict.fromkeys(["--cuda-graph-bs", "--cuda-graph-bs-decode"], FlagSpec(GRAPH_SIZES, "any"))
        self._own = own
        self._all = {
            f"--{each.name}": _sglang_only_spec(each.name, each) for each in SGLANG_ONLY_FLAGS if "*" not in each.name
        } | own
        self._flags_by_release = [*released_spellings(registry), (own.keys(), self._all.keys())]
        self._hint = registry.unknown_flag_hint

    def resolve(self, word: str) -> FlagSpec:
        """Return the flag that a word names. As in SGLang, any unambiguous prefix is accepted.

        A flag that has an effect in core wins a tie with an SGLang-only flag. The flags of each release are tried
        before those that came later, so that an abbreviation keeps its meaning.
        """
        spelling = word.replace("_", "-")
        if not spelling.startswith("--"):
            raise UsageError(f"there is no flag {word}{suggestion('-' + spelling, self._all)}")
        if spelling in self._all:
            return self._all[spelling]
        longer = sorted(each for each in self._all if each.startswith(spelling))
        for effective, sglang_only in self._flags_by_release:
            spellings = [each for each in longer if each in effective] or [
                each for each in longer if each in sglang_only
            ]
            if len(meanings := {self._all[each] for each in spellings}) == 1:
                return meanings.pop()
        if longer:
            raise UsageError(f"{word} is short for more than one flag: {some(longer, 4)}")
        if family := family_of(spelling[2:]):
            return _sglang_only_spec(spelling[2:], family)
        if spelling in _VLLM_EQUIVALENTS:
            raise UsageError(f"there is no flag {word} (it is vLLM's; did you mean {_VLLM_EQUIVALENTS[spelling]}?)")
        raise UsageError(f"there is no flag {word}{suggestion(spelling, self._all)}{self._hint}")

    def read(self, words: Sequence[str]) -> list[GivenFlag]:
        """Parse words into flags with their values. A word that belongs to no flag is the model's path.

        One `UsageError` names every mistake. It repeats no flag's value, which might be a secret.
        """
        given, loose, complaints = [], [], []
        rest = list(reversed(words))
        while rest:
            if not (parts := _FLAG.fullmatch(word := rest.pop())):
                loose.append(word)
                continue
            try:
                known = self.resolve(parts[1])
            except UsageError as error:
                complaints.append(str(error))
                while rest and not _is_flag(rest[-1]):
                    rest.pop()
                continue
            taken = _take_values(known, rest) if parts[2] is None else [parts[2]]
            if known.name == "command" and not taken and rest and " " in rest[-1]:  # It may start with a flag.
                taken = [rest.pop()]
            if (known.takes == "one" or known.name in LIST_SETTINGS) and not taken:
                complaints.append(f"{flag(known.name)} needs a value")
            given.append(GivenFlag(known, tuple(taken)))
        named = [each.values[0] for each in given if each.flag.name == "model_path" and each.values]
        misplaced = _misplaced(loose, named)
        has_key = any(each.flag.name in KEY_VARIABLES for each in given)
        complaints += (
            ["an argument has no place; a key with spaces needs quotes"] if misplaced and has_key else misplaced
        )
        if complaints:
            raise UsageError("; ".join(complaints))
        return given + [GivenFlag(self._own["--model-path"], (model,)) for model in loose]


def _is_flag(word: str) -> bool:
    return word.startswith("--") and bool(_FLAG.fullmatch(word))


def _take_values(known: FlagSpec, rest: list[str]) -> list[str]:
    """Pop a flag's values from `rest`, the remaining words in reverse order.

    A flag that takes any number of values stops at a mistyped flag, so that the mistake is reported.
    """
    if known.takes == "nothing":
        return [rest.pop()] if rest and rest[-1].lower() in ("true", "false") else []
    may_be_a_switch = known.sglang_only and "*" in known.sglang_only.name
    taken = [rest.pop()] if rest and not may_be_a_switch and not _is_flag(rest[-1]) else []
    while known.takes == "any" and rest and not _MANGLED.match(rest[-1]):
        taken.append(rest.pop())
    return taken


def _sglang_only_spec(name: str, sglang_only: SGLangOnlyFlag) -> FlagSpec:
    return FlagSpec(name.replace("-", "_"), "nothing" if sglang_only.is_switch else "any", sglang_only)


def _misplaced(loose: Sequence[str], named: Sequence[str]) -> list[str]:
    """Explain the words that belong to no flag, unless they are just the model's path."""
    if variables := [word.partition("=")[0] for word in loose if re.match(r"[A-Z_][A-Z\d_]*=", word)]:
        return [f"a variable goes before the command, not among its flags: {', '.join(variables)}"]
    if mangled := next(filter(None, map(_MANGLED.match, loose)), None):
        return [f"{mangled[0]!a} is no flag as typed; check its dashes and quotes, and for a space after a backslash"]
    if loose and named and loose[0] != named[-1]:
        return [f"two models are named: {loose[0]} and {named[-1]}"]
    return [f"cannot place the argument {word!r}" for word in loose[1:2]]
