"""Decides whether a prefill worker and a decode worker can serve together.

The same comparison runs offline, in `core plan --peer`, and between two workers when they meet. It covers what decides
the bytes of a page. TP and DP sizes, kernels, pool sizes and the number of draft tokens may all differ.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from core.api import AttentionNeed, RecurrentNeed, Role
from core.checkpoint.fingerprint import fingerprint
from core.messages.bootstrap import PROTOCOL
from core.plan import Plan
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, given_settings, setting_infos

Profile = Mapping[str, str]
"""What a worker's KV depends on, as a value for each trait. The traits are named as messages name them."""

_UNKNOWN = "unknown"
_LONGEST_VALUE = 48
_PROVENANCE = ("_name_or_path", "transformers_version")
_SETTING_OF = {
    "the dtype": "dtype",
    "the KV cache dtype": "kv_cache_dtype",
    "the page size": "page_size",
    "the recurrent state's dtype": "mamba_ssm_dtype",
    "the transfer backend": "disaggregation_transfer_backend",
}
"""The traits whose value can be given to a flag as it is."""
_MODEL, _DRAFT, _SWA_POOL = "the model", "the draft", "the SWA pool's window"
_DETERMINISM = "deterministic inference"


@dataclass(frozen=True, slots=True)
class Difference:
    """One trait in which the two workers of a pair disagree."""

    trait: str
    prefill: str
    decode: str

    def __str__(self) -> str:
        return f"{self.trait} is {self.prefill} on the prefill worker and {self.decode} on the decode worker"


@dataclass(frozen=True, slots=True)
class Peer:
    """The other worker's launch line, as `core plan --peer` planned it."""

    settings: Settings
    plan: Plan | None
    refusals: tuple[str, ...]
    """Why the line is refused by itself, if it is."""


def profile_of(plan: Plan) -> Profile:
    """Describe what a worker's KV depends on."""
    assert plan.disaggregation is not None
    state_dtypes = (each.need.state_dtype for each in plan.bindings if isinstance(each.need, RecurrentNeed))
    profile = {
        "the transfer protocol's version": str(PROTOCOL),
        "the transfer backend": plan.disaggregation.backend,
        _DETERMINISM: "on" if plan.deterministic else "off",
        "the dtype": plan.dtype,
        "the KV cache dtype": plan.kv.dtype,
        "the page size": str(plan.kv.page_size),
        _SWA_POOL: str(plan.kv.sliding.window if plan.kv.sliding else "absent"),
        "the recurrent state's dtype": next(state_dtypes, _UNKNOWN),
        **_model_traits(plan, "target"),
    }
    # A draft that reads the target's KV has none of its own to move.
    return profile | (_model_traits(plan, "draft") if plan.draft and not plan.draft.model.reads_target_kv else {})


def differences(prefill: Profile, decode: Profile) -> list[Difference]:
    """List what keeps a prefill worker's KV from serving a decode worker. A draft that only the former has is fine."""
    found = []
    for trait in {**prefill, **decode}:
        values = prefill.get(trait, "absent"), decode.get(trait, "absent")
        is_unused = trait.startswith(_DRAFT) and _DRAFT not in decode
        if values[0] != values[1] and _UNKNOWN not in values and not is_unused:
            found.append(Difference(trait, *values))
    # If the architectures differ, so does nearly all that belongs to them.
    owners = tuple(f"{each.trait}'s" for each in found if each.trait in (_MODEL, _DRAFT))
    return [each for each in found if not each.trait.startswith(owners)]


def peer_problems(settings: Settings, plan: Plan | None, peer: Peer) -> Iterator[Problem]:
    """Yield the reasons why this line and its `--peer` cannot serve together. The edits are to this line."""
    for refusal in peer.refusals:
        yield Problem(f"--peer is refused: {refusal}")
    modes = settings.disaggregation_mode, peer.settings.disaggregation_mode
    if set(modes) != {"prefill", "decode"}:
        wanted = {"prefill": "decode", "decode": "prefill"}.get(modes[1])
        message = f"--disaggregation-mode is {modes[0]} here and {modes[1]} in --peer; a pair is prefill and decode"
        yield Problem(message, (Edit("disaggregation_mode", wanted),) if wanted else ())
    elif plan and peer.plan:
        is_prefill = modes[0] == "prefill"
        for each in differences(*map(profile_of, (plan, peer.plan) if is_prefill else (peer.plan, plan))):
            yield Problem(str(each), _edits(each.trait, each.decode if is_prefill else each.prefill, peer.settings))


def _edits(trait: str, value: str, peer: Settings) -> tuple[Edit, ...]:
    """Return the edits that might give a trait the peer's `value`."""
    if setting := _SETTING_OF.get(trait):
        return Edit.if_valid(setting, int(value) if value.isdecimal() else value)
    if trait == _SWA_POOL:
        return (Edit("disable_hybrid_swa_memory", peer.disable_hybrid_swa_memory),)
    if trait == _DETERMINISM:
        return (Edit("enable_deterministic_inference", peer.enable_deterministic_inference),)
    if not trait.startswith(_DRAFT):
        return ()
    if value == "absent":
        return (Edit.drop("speculative_algorithm"),)
    names = [name for name in setting_infos() if name.startswith("speculative_") and not name.endswith("_backend")]
    first, *others = (Edit(name, getattr(peer, name)) for name in given_settings(peer, names))
    return (Edit(first.setting, first.value, tuple(others)),)


def _model_traits(plan: Plan, role: Role) -> dict[str, str]:
    source = plan.draft if role == "draft" and plan.draft else plan
    model, name = source.model, _DRAFT if role == "draft" else _MODEL
    needs = [each.need for each in plan.bindings if each.role == role and isinstance(each.need, AttentionNeed)]
    return {
        name: model.architecture,
        f"{name}'s implementation": model.fallback or "native",
        f"{name}'s weight fingerprint": fingerprint(source.weights) or _UNKNOWN,
        f"{name}'s KV layout": "+".join(sorted({each.kv_layout for each in needs})),
        f"{name}'s KV scaling": "on" if any(each.kv_scaled for each in needs) else "off",
        **{f"{name}'s {key}": _spelt(value) for key, value in model.config.items() if key not in _PROVENANCE},
    }


def _spelt(value: Any) -> str:
    """Spell a config's value as JSON, or as a hash of that if it is long."""
    text = json.dumps(value, sort_keys=True, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"#{hashlib.sha256(text.encode()).hexdigest()[:12]}"
