"""Checks `--dtype`, `--quantization` and `--context-length` against what the checkpoint can be served with."""

from collections.abc import Iterator

from core.api import CPU, UNQUANTIZED, WeightFormat
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.plugins.registry import Registry
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings, flag

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16"}


def choose_dtype(settings: Settings, stored: StoredModel, device: str) -> str:
    """Return the dtype of the activations."""
    if settings.dtype != "auto":
        return _DTYPE_SPELLINGS.get(settings.dtype, settings.dtype)
    # An encoder's activations are small, and the three more bits of float16 show in its embeddings.
    suits_float16 = stored.dtype == "float16" or (stored.description.is_encoder and stored.dtype != "bfloat16")
    keeps_float16 = suits_float16 and not stored.description.overflows_float16
    return "float32" if device == CPU else "float16" if keeps_float16 else "bfloat16"


def load_time_format(
    settings: Settings, stored: StoredModel, registry: Registry
) -> tuple[WeightFormat | None, list[Problem]]:
    """Return the format that `--quantization` converts weights to as they load, and any problem with that flag.

    The format is None if the flag is absent, is refused, or just names the format that the checkpoint already has.
    """
    wanted, found = settings.quantization, {each.name: each for each in stored.formats.values()}
    quantized = [each for each in found.values() if each.name != UNQUANTIZED]
    if wanted is None or any(wanted in {each.name, *each.spellings} for each in quantized or found.values()):
        return None, []
    makers = {each.made_at_load_for: each for each in registry.formats.values() if each.made_at_load_for}
    if wanted in makers and not quantized:
        return makers[wanted], []
    message = f"--quantization is {wanted}, but the checkpoint's weights are {' and '.join(sorted(found))}"
    hint = "" if quantized else f", and only {', '.join(makers)} can be made while they load"
    meant = (Edit("quantization", wanted.lower()),) if wanted.lower() in makers and not quantized else ()
    return None, [Problem(message + hint, (*meant, Edit.drop("quantization")))]


def model_limit_problems(settings: Settings, stored: StoredModel, draft: StoredModel | None) -> Iterator[Problem]:
    """Yield a problem for each requested dtype or context length that the target or the draft cannot support."""
    if stored.description.overflows_float16:
        for name in ("dtype", "kv_cache_dtype"):
            if getattr(settings, name) in ("half", "float16"):
                message = f"{flag(name)} is float16, which this model's activations overflow; bfloat16 holds them"
                yield Problem(message, (Edit(name, "bfloat16"),))
    covered = stored.description.max_context
    if stored.description.is_encoder and (settings.context_length or 0) > covered:
        message = f"--context-length is {settings.context_length}, but the model has {covered} positions"
        yield Problem(message, (Edit("context_length", covered),))
    elif settings.context_length and settings.context_length > covered:
        yield Problem(
            f"--context-length is {settings.context_length}, but the model's rope covers {covered} positions; "
            "a longer context needs rope_scaling, in its config or in --json-model-override-args",
            (Edit("context_length", covered),),
        )
    elif draft and (settings.context_length or 0) > (covered := draft.description.max_context):
        yield Problem(
            f"--context-length is {settings.context_length}, but the draft covers {covered} positions",
            (Edit("context_length", covered), Edit.drop("speculative_algorithm")),
        )
