"""Pins: the flags that name a backend. On the sites that it matches, a pin is honoured or refused, never replaced."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from core.api import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TENSOR_STATIC,
    NVFP4,
    AttentionNeed,
    LinearNeed,
    Need,
    Phase,
    RecurrentNeed,
    Role,
)
from core.api.needs import AnyKind
from core.planning.inputs.plugins.registry import Registry
from core.planning.settings import Settings, flag


@dataclass(frozen=True, slots=True)
class Selector:
    """The sites that a pin flag applies to."""

    kind: AnyKind
    phases: tuple[Phase, ...] = ()
    """The phases to match. Empty matches all."""
    weight_formats: tuple[str, ...] = ()
    """The linear layers' weight formats to match. Empty matches all."""
    role: Role = "target"
    """The model that the pin is for. A pin for the target also matches the draft, but only as a preference."""
    variants: tuple[str, ...] = ()
    """The attention or recurrent layers' variants to match. Empty matches all."""

    def matches(self, role: Role, need: Need) -> bool:
        if self.kind != need.KIND or self.role not in ("target", role):
            return False
        traits = {"phase": self.phases, "weight_format": self.weight_formats, "variant": self.variants}
        return all(getattr(need, trait) in values for trait, values in traits.items() if values)


# Narrower pins come first, because a need obeys the first pin that matches it.
_SELECTORS = {
    "speculative_draft_attention_backend": Selector("attention", role="draft"),
    "speculative_moe_runner_backend": Selector("moe", role="draft"),
    "speculative_moe_a2a_backend": Selector("dispatch", role="draft"),
    "prefill_attention_backend": Selector("attention", ("prefill",)),
    "decode_attention_backend": Selector("attention", ("decode", "verify")),
    "attention_backend": Selector("attention"),
    "fp8_gemm_backend": Selector("quant", weight_formats=(FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_TENSOR_STATIC)),
    "fp4_gemm_backend": Selector("quant", weight_formats=(NVFP4,)),
    "gemm_backend": Selector("quant"),
    "moe_runner_backend": Selector("moe"),
    "moe_a2a_backend": Selector("dispatch"),
    "linear_attn_prefill_backend": Selector("recurrent", ("prefill",), variants=("gated_delta",)),
    "linear_attn_verify_backend": Selector("recurrent", ("verify",), variants=("gated_delta",)),
    "linear_attn_decode_backend": Selector("recurrent", ("decode", "verify"), variants=("gated_delta",)),
    "linear_attn_backend": Selector("recurrent", variants=("gated_delta",)),
    "mamba_backend": Selector("recurrent", variants=("mamba2",)),
    "lora_backend": Selector("lora"),
}


@dataclass(frozen=True, slots=True)
class Pin:
    """A flag that names a backend, such as `--attention-backend triton`, with the sites that it applies to."""

    setting: str
    selector: Selector
    backend: str

    def __str__(self) -> str:
        return f"{flag(self.setting)} {self.backend}"


def read_pins(settings: Settings) -> list[Pin]:
    """Return the pins that the settings give, narrowest first."""
    given = {setting: getattr(settings, setting) for setting in _SELECTORS}
    if not settings.serves_lora:  # SGLang's launch lines may name a LoRA backend that nothing uses.
        del given["lora_backend"]
    for setting in ("moe_a2a_backend", "speculative_moe_a2a_backend"):
        if given[setting].lower() == "none":  # There is then no dispatcher to pin.
            del given[setting]
    return [Pin(setting, _SELECTORS[setting], name) for setting, name in given.items() if name != "auto"]


def within_offered_formats(pin: Pin, needs: Iterable[tuple[Role, Need]], registry: Registry) -> tuple[Pin, list[str]]:
    """Narrow `--gemm-backend` to the weight formats that its backend offers, and list those that it leaves to `auto`.

    A quantized checkpoint usually has an unquantized head, which a kernel for one format cannot run. If the backend
    offers none of the target's formats, the pin keeps them all, so that it is refused rather than ignored.
    """
    if pin.setting != "gemm_backend" or not (installed := registry.find("quant", pin.backend)):
        return pin, []
    linears = [(role, need.weight_format) for role, need in needs if isinstance(need, LinearNeed)]
    formats = {name for _, name in linears}
    offered = {name for name in formats if any(name in o.traits["weight_format"] for o in installed.backend.offers)}
    if not any(role == "target" and name in offered for role, name in linears):
        return pin, []
    return replace(pin, selector=replace(pin.selector, weight_formats=tuple(sorted(offered)))), sorted(
        formats - offered
    )


def within_offered_variants(pin: Pin, needs: Iterable[tuple[Role, Need]], registry: Registry) -> tuple[Pin, list[str]]:
    """Narrow an attention pin to the variants that its backend offers, and list those that it leaves to `auto`.

    In a model that mixes dense and sparse layers, a backend may be meant for either. If it offers none of the target's
    variants, the pin keeps them all, so that it is refused rather than ignored.
    """
    if pin.selector.kind != "attention" or not (installed := registry.find("attention", pin.backend)):
        return pin, []
    sites = {(role, need.variant) for role, need in needs if isinstance(need, AttentionNeed)}
    offers = [each.traits.get("variant", ["gqa"]) for each in installed.backend.offers]
    offered = {name for _, name in sites if any(name in each for each in offers)}
    own = {name for role, name in sites if role == pin.selector.role}
    if own <= offered or own.isdisjoint(offered):
        return pin, []
    return replace(pin, selector=replace(pin.selector, variants=tuple(sorted(offered)))), sorted(own - offered)


def within_offered_phases(pin: Pin, needs: Iterable[Need], registry: Registry) -> tuple[Pin, list[Phase]]:
    """Narrow `--mamba-backend` to the phases that its backend offers, and list those that it leaves to `auto`.

    In SGLang the flag chooses the decode kernel alone, and no other flag pins one phase of Mamba-2. If the backend
    offers none of the phases, the pin keeps them all, so that it is refused rather than ignored.
    """
    if pin.setting != "mamba_backend" or not (installed := registry.find("recurrent", pin.backend)):
        return pin, []
    phases = {need.phase for need in needs if isinstance(need, RecurrentNeed) and pin.selector.matches("target", need)}
    offers = [each for each in installed.backend.offers if "mamba2" in each.traits["variant"]]
    if not (offered := {phase for phase in phases if any(phase in each.traits["phase"] for each in offers)}):
        return pin, []
    return replace(pin, selector=replace(pin.selector, phases=tuple(sorted(offered)))), sorted(phases - offered)


def pin_for(role: Role, need: Need, pins: list[Pin]) -> Pin | None:
    """Return the first pin that matches a need, or None."""
    return next((pin for pin in pins if pin.selector.matches(role, need)), None)
