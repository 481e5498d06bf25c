"""Turns SGLang-only flags and environment variables into settings, refusals or notes. None is silently ignored."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from core.cli.flags.parser import GivenFlag
from core.cli.flags.sglang_flags import GROUPS, UNSUPPORTED_VALUES
from core.cli.pasted import UNSET
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag, setting_infos
from core.planning.wording import listed

SETTING_VARIABLES: dict[str, tuple[str, str | bool]] = {
    "SGLANG_USE_CUTLASS_BACKEND_FOR_FP4_GEMM": ("fp4_gemm_backend", "flashinfer_cutlass"),
    "SGLANG_RETURN_ORIGINAL_LOGPROB": ("return_original_logprob", True),
}
"""SGLang variables that, when on, change the default of a setting, each with that setting and its value."""
IGNORED_VARIABLES = {
    "SGLANG_ENABLE_SPEC_V2": "speculation overlaps with the host's work unless --disable-overlap-schedule is given",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "the context stays within the rope of the model and of its draft",
}
"""SGLang variables that have no effect, each with the reason that its note gives."""
_SGLANG_PREFIXES = ("SGLANG_", "SGL_")
_LIBRARY_VARIABLES = re.compile(
    r"(CUDA|NCCL|GLOO|FI|UCX|NVSHMEM|TRTLLM|FLASHINFER|TRITON|TORCH|PYTORCH|OMP)_\w+|HF_(HOME|HUB_CACHE|HUB_OFFLINE)"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")
_HOLDS_MORE = re.compile(r"@|\s\w+=")  # Credentials in a URL, or another variable within the same quotes.
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def check_sglang_only_flags(given: Sequence[GivenFlag], settings: Settings) -> tuple[list[Problem], list[str]]:
    """Return one problem or one note for each group of SGLang-only flags that was given.

    Unlike those of other problems, the edits of these are all required, not alternatives.
    """
    problems, notes = [], []
    latest = {each.flag.name: each for each in given if each.flag.sglang_only}
    for group in GROUPS:
        members = [each for each in latest.values() if each.flag.sglang_only and each.flag.sglang_only.group is group]
        members = [each for each in members if each.flag.takes != "nothing" or each.is_on]
        if asking := [each for each in members if _requests_feature(each)]:
            edits = [Edit.drop_option(each.flag.name, group.caveat) for each in members]
            edits += [Edit.drop("host")] if group.protects and settings.host not in _LOOPBACK else []
            problems.append(Problem(f"{listed(map(_shown, asking))}: {group.reason}", tuple(edits)))
        elif members:
            notes.append(_no_effect_note([flag(each.flag.name) for each in members], group.reason))
    return problems, notes


def take_unsupported_values(values: dict[str, object]) -> Iterator[Problem]:
    """Remove from `values` those that SGLang accepts and core does not, and yield a problem for each.

    They are refusals rather than usage errors, because a fix can be offered.
    """
    for name, (nearest, unsupported) in UNSUPPORTED_VALUES.items():
        if (value := values.get(name)) in unsupported.split():
            del values[name]
            offered = ", ".join(setting_infos()[name].choices)
            yield Problem(f"{flag(name)} {value} is not supported (it takes {offered})", (Edit(name, nearest),))


def settings_from_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    """Return the defaults that SGLang's environment variables give to settings."""
    return dict(meaning for name, meaning in SETTING_VARIABLES.items() if _is_on(variables.get(name, "")))


def flag_for(variable: str) -> str:
    """Return the flag, with its value if it takes one, that one of `SETTING_VARIABLES` stands for."""
    setting, value = SETTING_VARIABLES[variable]
    return flag(setting) if value is True else f"{flag(setting)} {value}"


def variables_to_keep(pasted: Mapping[str, str]) -> dict[str, str]:
    """Return the pasted variables that a fix repeats: only those that libraries read, since others may be secret."""
    wanted = {
        name: value for name, value in pasted.items() if _LIBRARY_VARIABLES.fullmatch(name) and UNSET not in value
    }
    return {name: value for name, value in wanted.items() if not _SECRET.search(name) and not _HOLDS_MORE.search(value)}


def variable_notes(own: Mapping[str, str], pasted: Mapping[str, str], settings: Settings) -> Iterator[str]:
    """Yield notes on how the variables of this process (`own`) and of a pasted command were treated."""
    variables = {name: value for name, value in {**own, **pasted}.items() if name.startswith(_SGLANG_PREFIXES)}
    for name, (setting, value) in SETTING_VARIABLES.items():
        if _is_on(variables.pop(name, "")):
            is_read = getattr(settings, setting) == value
            yield f"{name} is read as {flag_for(name)}" if is_read else f"{flag(setting)} overrides {name}"
    yield from (_no_effect_note([name], reason) for name, reason in IGNORED_VARIABLES.items() if name in variables)
    if others := sorted(variables.keys() - IGNORED_VARIABLES.keys()):
        yield _no_effect_note(others, "core is configured by flags alone")
    if kept := variables_to_keep(pasted):
        yield f"set for the libraries that read them, and kept in any fix: {', '.join(kept)}"
    if withheld := [
        name for name in pasted if name.isupper() and name not in kept and not name.startswith(_SGLANG_PREFIXES)
    ]:
        yield f"set in the command, and left out of any fix in case they are secret: {', '.join(withheld)}"


def _requests_feature(given: GivenFlag) -> bool:
    """Whether an SGLang-only flag must be refused: it is listed as refused, and its value is not a neutral one."""
    assert given.flag.sglang_only
    harmless = ("", *given.flag.sglang_only.neutral)
    return given.flag.sglang_only.refused and not (len(given.values) == 1 and given.values[0].lower() in harmless)


def _shown(given: GivenFlag) -> str:
    assert given.flag.sglang_only
    return " ".join([flag(given.flag.name), *(given.values[:1] if given.flag.sglang_only.neutral else ())]).strip(UNSET)


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "y")


def _no_effect_note(names: Sequence[str], reason: str) -> str:
    return f"{listed(names)} {'has' if len(names) == 1 else 'have'} no effect: {reason}"
