"""Decides which steps run in CUDA graphs. This comes before memory is sized, because graphs reserve memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from core.api import CPU
from core.plan import KINDS, Binding, Layout
from core.planning.problems import Edit, Shortfall
from core.planning.settings import Settings
from core.planning.solve.backends.pins import pin_for, read_pins


@dataclass(frozen=True, slots=True)
class GraphChoice:
    """Whether decode and prefill use CUDA graphs, with a warning if something prevents it."""

    decode: bool
    prefill: bool
    shortfalls: tuple[Shortfall, ...] = ()

    def batch_sizes(self, settings: Settings, max_sequences: int) -> tuple[int, ...]:
        """The batch sizes for which a decode graph is captured."""
        if not self.decode:
            return ()
        largest = min(settings.cuda_graph_max_bs or max_sequences, max_sequences)
        ladder = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, largest, 64)]
        return (*(size for size in ladder if size < largest), largest)


def choose_graphs(settings: Settings, bindings: Sequence[Binding], layout: Layout, device: str) -> GraphChoice:
    """Enable decode and prefill graphs, each unless it would contain a kernel or collective that cannot be captured."""
    if device == CPU or settings.disable_cuda_graph:
        return GraphChoice(False, False)
    # Pipeline stages send and receive outside their graphs, so a stage of one rank captures no collective.
    if settings.dist_backend == "gloo" and (layout.tp > 1 or layout.pp == 1):
        return GraphChoice(False, False, (_shortfall(False, "Gloo's collectives", [Edit.drop("dist_backend")]),))
    # Prefill graphs hold only the target's linear and MoE layers: attention runs between them, and a draft after them.
    held = [each for each in bindings if each.role == "target" and KINDS[each.kind].in_prefill_graphs]
    # DP-attention groups would have to agree on their padding.
    prefill = layout.attention_dp == 1 and all(each.graph != "none" for each in held)
    # The host cannot plan attention between the forward passes of a speculative step.
    capturable = {"device_lengths"} if settings.speculative_algorithm else {"device_lengths", "host_planned"}
    blockers = [each for each in bindings if each.graph not in capturable and each.phase != "prefill"]
    if not blockers:
        return GraphChoice(True, prefill)
    names, pins = sorted({each.id for each in blockers}), read_pins(settings)
    edits = [Edit.drop(pin.setting) for each in blockers if (pin := pin_for(each.role, each.need, pins))]
    edits += [Edit.drop("exclude_backend"), *(Edit("exclude_backend", (name,)) for name in names)]
    edits += [Edit.drop("speculative_algorithm")]
    edits = [edit for edit in dict.fromkeys(edits) if edit.applied_to(settings) != settings]
    return GraphChoice(False, prefill, (_shortfall(prefill, " or ".join(names), edits),))


def _shortfall(keeps_prefill: bool, blockers: str, edits: Sequence[Edit]) -> Shortfall:
    prefill = "prefill keeps its graphs" if keeps_prefill else "prefill has none either"
    message = f"decoding runs without CUDA graphs, which cannot capture {blockers}; {prefill}"
    return Shortfall("graphs", message, tuple(edits))
