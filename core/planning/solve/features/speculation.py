"""Turns the speculative flags and the draft model into the need that a speculative worker must serve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.api import CPU, Offer, OneOf, SpeculativeBackend, SpeculativeNeed
from core.api.models import ModelDescription
from core.api.models.description import LM_HEAD
from core.plan import Binding
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.model.unserved import unserved_reason
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.shipped_plugins import install_hint_for_algorithm
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag, given_settings, setting_infos
from core.planning.wording import nearest, suggestion

_DEFAULT_STEPS = 3
_NO_SPECULATION = Edit.drop("speculative_algorithm")


@dataclass(frozen=True, slots=True)
class Speculation:
    """The speculative decoding that the flags request: the worker's need and the draft model, if there are any."""

    need: SpeculativeNeed | None = None
    draft: StoredModel | None = None
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    token_map: str | None = None


def requested_speculation(
    settings: Settings, draft: StoredModel | None, registry: Registry, device: str, dtype: str
) -> Speculation:
    """Build the speculative worker's need from the flags, and check that the draft model suits the algorithm.

    `draft` is the model that `--speculative-draft-model-path` names, or else the target's own MTP layer, if it has one.
    """
    if not settings.speculative_algorithm:
        return Speculation(notes=tuple(f"{flag(name)} has no effect without an algorithm" for name in _given(settings)))
    algorithm = settings.speculative_algorithm.upper()
    offers = _offers(registry)
    if not (fitting := [offer for offer in offers if algorithm in offer.traits["algorithm"]]):
        return Speculation(problems=(_unknown_algorithm_problem(algorithm, offers),))

    def takes(kind: str) -> bool:
        return any(kind in offer.traits["draft_kind"] for offer in fitting)

    notes = []
    if not (draft and takes(draft.description.draft_kind)):
        if not takes("none"):
            wanted = " or ".join(name for kind, name in registry.draft_kinds.items() if takes(kind))
            wanted = wanted or "a kind of draft that no installed plugin declares"
            return Speculation(
                problems=(_missing_draft_problem(f"{algorithm} needs {wanted}", settings, draft, registry),)
            )
        draft = None
        notes += [f"{flag(name)} has no effect: {algorithm} has no draft" for name in _given(settings, "model_path")]
    kind = draft.description.draft_kind if draft else "none"
    problems: list[Problem] = []
    if draft and draft.description.block_size:
        tokens = _block_size(settings, draft.description.block_size)
        steps, top_k = tokens - 1, 1
        notes += _block_notes(settings, algorithm, tokens, draft.description.block_size)
        problems += _block_problems(settings)
    else:
        steps, top_k, tokens = _sizes(settings)
        if settings.speculative_num_draft_tokens not in (None, tokens):
            notes.append(f"--speculative-num-draft-tokens is taken as {tokens}, which a chain of {steps} steps has")
        notes += [f"{flag(name)} has no effect: {algorithm} drafts no block" for name in _given(settings, "block_size")]
    problems += _draft_problems(draft, top_k) if draft else ()
    if draft and draft.description.reads_target_kv and top_k > 1:
        message = (
            f"--speculative-eagle-topk is {top_k}, but a draft that reads the target's KV cache drafts only chains"
        )
        problems.append(Problem(message, (Edit("speculative_eagle_topk", 1),)))
    token_map = settings.speculative_token_map
    if token_map and not (draft and _takes_token_map(draft.description)):
        notes.append("--speculative-token-map has no effect: it is for an EAGLE or MTP draft that has no LM head")
        token_map = None
    overlap = device != CPU and not settings.disable_overlap_schedule
    need = SpeculativeNeed(
        device=device,
        dtype=dtype,
        algorithm=algorithm,
        draft_kind=kind,
        steps=steps,
        draft_tokens=tokens,
        top_k=top_k,
        overlap=overlap,
    )
    return Speculation(need, draft, tuple(problems), tuple(notes), token_map)


def choose_adaptive(
    settings: Settings, bindings: Sequence[Binding], registry: Registry, device: str
) -> tuple[bool, tuple[str, ...]]:
    """Return whether the draft length adapts, with a note if the chosen worker prevents it.

    On a CPU it does not by default, so that a run can be repeated exactly: the lengths follow from measured times.
    """
    chosen = next((each for each in bindings if each.kind == "speculative"), None)
    asked = settings.speculative_draft_length
    if chosen is None or asked == "fixed" or (asked == "auto" and device == CPU):
        return False, ()
    backend = next(each.backend for each in registry.of_kind("speculative") if each.id == chosen.id)
    if isinstance(backend, SpeculativeBackend) and backend.adaptive:
        return True, ()
    return False, (f"every step verifies a whole draft, because {chosen.id} does not declare that it is adaptive",)


def may_take_a_draft(settings: Settings, registry: Registry) -> bool:
    """Whether the requested algorithm can use a draft model. If not, a broken draft is no reason to refuse."""
    algorithm = (settings.speculative_algorithm or "").upper()
    fitting = [offer for offer in _offers(registry) if algorithm and algorithm in offer.traits["algorithm"]]
    return any(kind in offer.traits["draft_kind"] for offer in fitting for kind in registry.draft_kinds)


def _takes_token_map(draft: ModelDescription) -> bool:
    return not draft.block_size and all(site.name != LM_HEAD for site in draft.linears)


def _offers(registry: Registry) -> list[Offer]:
    return [offer for each in registry.of_kind("speculative") for offer in each.backend.offers]


def _sizes(settings: Settings) -> tuple[int, int, int]:
    """Return the draft steps, the top-k and the number of tokens to verify, deriving any that the flags leave out."""
    steps, tokens = settings.speculative_num_steps, settings.speculative_num_draft_tokens
    if (top_k := settings.speculative_eagle_topk) == 1:
        steps = steps or (max(tokens - 1, 1) if tokens else _DEFAULT_STEPS)
        return steps, 1, steps + 1
    steps = steps or _DEFAULT_STEPS
    return steps, top_k, tokens or min(max(2 * top_k, steps + 1), 1 + top_k * steps)


def _block_size(settings: Settings, trained: int) -> int:
    """Return the tokens in a block draft's block: as either flag says, or else as many as it was trained on."""
    return max(settings.speculative_dflash_block_size or settings.speculative_num_draft_tokens or trained, 2)


def _block_notes(settings: Settings, algorithm: str, tokens: int, trained: int) -> Iterator[str]:
    # SGLang counts a block as one step, and a saved plan counts its draft tokens.
    if settings.speculative_num_steps not in (None, 1, tokens - 1):
        yield f"--speculative-num-steps has no effect: {algorithm} drafts its block of {tokens} in one pass"
    if settings.speculative_eagle_topk != 1:
        yield f"--speculative-eagle-topk has no effect: {algorithm} drafts a chain"
    if 1 in (settings.speculative_dflash_block_size, settings.speculative_num_draft_tokens):
        yield "a block of 1 would hold no draft token, so it is taken as 2"
    if tokens > trained:
        yield f"the draft was trained on blocks of {trained}, so blocks of {tokens} may lower acceptance"


def _block_problems(settings: Settings) -> Iterator[Problem]:
    block, verified = settings.speculative_dflash_block_size, settings.speculative_num_draft_tokens
    if block and verified and block != verified:
        yield Problem(
            f"--speculative-dflash-block-size is {block} and --speculative-num-draft-tokens is {verified}, "
            "but both set the size of the block",
            (Edit.drop("speculative_num_draft_tokens"), Edit.drop("speculative_dflash_block_size")),
        )


def _given(settings: Settings, ending: str = "") -> list[str]:
    names = [name for name in setting_infos() if name.startswith("speculative_") and name.endswith(ending)]
    return given_settings(settings, names)


def _algorithms(offers: list[Offer]) -> list[str]:
    listed = [offer.traits["algorithm"] for offer in offers]
    return sorted({name for each in listed if isinstance(each, OneOf) for name in each.values})


def _unknown_algorithm_problem(algorithm: str, offers: list[Offer]) -> Problem:
    if reason := unserved_reason(algorithm):
        return Problem(f"--speculative-algorithm {algorithm}: {reason}", (_NO_SPECULATION,))
    installed = _algorithms(offers)
    message = f"--speculative-algorithm {algorithm}: no installed plugin provides it"
    if advice := install_hint_for_algorithm(algorithm):
        return Problem(message + advice, (_NO_SPECULATION,))
    message += f"{suggestion(algorithm, installed)}; installed are {', '.join(installed) or 'none'}"
    meant = nearest(algorithm, installed)
    return Problem(message, (Edit("speculative_algorithm", meant), _NO_SPECULATION) if meant else (_NO_SPECULATION,))


def _missing_draft_problem(
    requirement: str, settings: Settings, draft: StoredModel | None, registry: Registry
) -> Problem:
    kind = draft.description.draft_kind if draft else "none"
    path = settings.speculative_draft_model_path
    found = "name a draft with --speculative-draft-model-path"
    if path and draft:
        found = f"{path} is {registry.draft_kinds[kind]}"
    others = _algorithms([offer for offer in _offers(registry) if kind in offer.traits["draft_kind"]])
    edits = (*(Edit("speculative_algorithm", name) for name in others[:1]), _NO_SPECULATION)
    return Problem(f"--speculative-algorithm {requirement}; {found}", edits)


def _draft_problems(draft: StoredModel, top_k: int) -> Iterator[Problem]:
    yield from (Problem(f"the draft: {problem.message}", (_NO_SPECULATION,)) for problem in draft.problems)
    if top_k > (known := draft.description.vocab_size):
        message = f"--speculative-eagle-topk is {top_k}, but the draft knows {known} tokens"
        yield Problem(message, (Edit.drop("speculative_eagle_topk"),))
