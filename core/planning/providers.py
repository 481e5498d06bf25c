"""What core's models need and only a plugin brings, so that a refusal can say what to install."""

from core.description import ModelDescription
from core.planning.problems import Problem
from core.planning.registry import Registry
from core.planning.wording import layer_ranges

_SPARSE = "install core-attn-nsa (plugins/attn_nsa in core's repository)"
_BY_VARIANT = {"sparse_mla": _SPARSE}
_EAGLE = "install core-spec-eagle (plugins/spec_eagle in core's repository)"
_BY_ALGORITHM = dict.fromkeys(["EAGLE", "EAGLE3", "NEXTN"], _EAGLE)
_BY_FLAG_PREFIX = {"--nsa-": _SPARSE, "--dsa-": _SPARSE}


def uncacheable(model: ModelDescription, registry: Registry) -> list[Problem]:
    """The kinds of attention that no layout holds. Without one there is no need to negotiate over."""
    held = {variant for layout in registry.layouts.values() for variant in layout.variants}
    problems = []
    for variant in sorted({site.variant for site in model.attentions} - held):
        layers = layer_ranges(site.layer for site in model.attentions if site.variant == variant)
        advice = f"; {_BY_VARIANT[variant]}" if variant in _BY_VARIANT else ""
        problems.append(Problem(f"{layers}, attention: no installed plugin runs {variant}{advice}"))
    return problems


def advice_for_algorithm(algorithm: str) -> str:
    return f"; {_BY_ALGORITHM[algorithm]}" if algorithm in _BY_ALGORITHM else ""


def advice_for_flag(unknown: str, registry: Registry) -> str:
    """Empty unless the flag belongs to a plugin that is absent."""
    for prefix, advice in _BY_FLAG_PREFIX.items():
        if unknown.startswith(prefix) and not any(each.startswith(prefix) for each in registry.flag_spellings):
            return f": {advice}"
    return ""
