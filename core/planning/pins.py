"""Flags that name a backend. A pin is honoured or refused on the sites that it matches, never swapped."""

from dataclasses import dataclass

from core.api import AttentionNeed, Kind, Need, Phase
from core.planning.settings import Settings, flag


@dataclass(frozen=True, slots=True)
class Selector:
    kind: Kind
    phases: tuple[Phase, ...] = ()
    """Empty for all."""

    def matches(self, need: Need) -> bool:
        in_phase = not self.phases or (isinstance(need, AttentionNeed) and need.phase in self.phases)
        return self.kind == need.KIND and in_phase


# The narrower come first: a need obeys the first pin that matches it.
_SELECTORS = {
    "prefill_attention_backend": Selector("attention", ("prefill",)),
    "decode_attention_backend": Selector("attention", ("decode", "verify")),
    "attention_backend": Selector("attention"),
    "gemm_backend": Selector("quant"),
    "moe_runner_backend": Selector("moe"),
}


@dataclass(frozen=True, slots=True)
class Pin:
    setting: str
    selector: Selector
    backend: str

    def __str__(self) -> str:
        return f"{flag(self.setting)} {self.backend}"


def read_pins(settings: Settings) -> list[Pin]:
    given = {setting: getattr(settings, setting) for setting in _SELECTORS}
    return [Pin(setting, _SELECTORS[setting], name) for setting, name in given.items() if name != "auto"]


def pin_for(need: Need, pins: list[Pin]) -> Pin | None:
    return next((pin for pin in pins if pin.selector.matches(need)), None)
