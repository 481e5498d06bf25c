"""Decides whose MoE layers dispatch their tokens all-to-all, and what that asks of the layout and the backends."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import structs

from core.api import DispatchNeed, MoENeed, Role
from core.api.models import ModelDescription
from core.plan import Layout
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag
from core.planning.solve.backends.site_groups import GroupedModel, SameShapeSites

_SETTINGS: Mapping[Role, str] = {"target": "moe_a2a_backend", "draft": "speculative_moe_a2a_backend"}
_ROUTED_BY_CORE = {
    "routed": True,
    "routing": "softmax_renormalized",
    "groups": 1,
    "kept_groups": 1,
    "routed_scale": 1.0,
}


@dataclass(frozen=True, slots=True)
class DispatchChoice:
    """The models that dispatch all-to-all, and the layout that results."""

    layout: Layout
    roles: tuple[Role, ...] = ()
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def undo(self) -> tuple[Edit, ...]:
        """The edits that go back to gathering tokens, under which the EP size is free again."""
        return tuple(Edit.drop(_SETTINGS[role]) for role in self.roles)

    def applied_to(self, grouped: GroupedModel) -> GroupedModel:
        """Give a model's MoE sites a dispatcher. Tokens are routed before they travel, so no kernel may route them."""
        if grouped.role not in self.roles:
            return grouped
        layout, weighted = self.layout, list[SameShapeSites]()
        ranks = {"ep_size": layout.tp, "nodes": -(-layout.tp // layout.local_ranks)}
        for each in grouped.weighted:
            if each.need is MoENeed:
                shape = {name: each.shape[name] for name in ("hidden", "experts", "top_k")}
                weighted.append(replace(each, shape={**each.shape, **_ROUTED_BY_CORE}))
                weighted.append(replace(each, need=DispatchNeed, shape=shape | ranks))
            else:
                weighted.append(each)
        return replace(grouped, weighted=weighted)


def choose_dispatch(
    settings: Settings, layout: Layout, target: ModelDescription, draft: ModelDescription | None
) -> DispatchChoice:
    """Read the all-to-all flags. A dispatcher needs whole experts on every rank, so the EP size becomes the TP size."""
    # One rank has nobody to send to, unless a library for collectives was named in order to try it out.
    if layout.tp == 1 and settings.dist_backend == "auto":
        return DispatchChoice(layout)
    for_target, for_draft = settings.moe_a2a_backend.lower(), settings.speculative_moe_a2a_backend.lower()
    asked: dict[Role, tuple[ModelDescription | None, str]] = {
        "target": (target, for_target),
        "draft": (draft, for_target if for_draft == "auto" else for_draft),
    }
    roles = tuple(role for role, (model, name) in asked.items() if model and model.experts and name != "none")
    choice = DispatchChoice(structs.replace(layout, ep=layout.tp) if roles else layout, roles)
    if choice.layout.ep == layout.ep:
        return choice
    cause = f"{flag(_SETTINGS['draft' if for_target == 'none' else 'target'])} puts whole experts on every rank"
    if layout.ep == 1:
        return replace(choice, notes=(f"--ep-size is taken as {layout.tp}, because {cause}",))
    message = f"--ep-size is {layout.ep}, but {cause}, so it must equal --tp-size"
    return replace(choice, problems=(Problem(message, (Edit("ep_size", layout.tp), *choice.undo)),))
