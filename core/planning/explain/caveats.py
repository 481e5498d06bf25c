"""Says what a fix gives up: the ways in which the edited command would not serve what the original asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.api import E4M3
from core.planning.problems import Edit
from core.planning.settings import Settings, given_settings

_IF_DROPPED = {
    "is_embedding": "the model generates text instead of embeddings",
    "enable_multimodal": "images and audio are refused",
    "tool_call_parser": "tool calls come back as plain text, unless auto recognizes the chat template",
    "reasoning_parser": "reasoning stays in the reply's text, unless auto recognizes the chat template",
    "chat_template": "prompts are made with the model's own chat template",
    "tokenizer_path": "text goes through the model's own tokenizer",
    "json_model_override_args": "the model's config is not overridden",
    "lora_target_modules": "adapters may change other modules than those that were named",
    "max_lora_rank": "adapters have another limit on their rank",
    "enable_deterministic_inference": "a request's output may depend on its batch",
    "enable_memory_saver": "a trainer cannot release the server's memory",
    "host": "only this host can reach the server",
    "expect": "the stack is not the saved one",
}
_IF_ADDED = {
    "skip_tokenizer_init": "requests and replies hold token ids, and no text",
    "sampling_defaults": "the model's own sampling defaults are not used",
}
_PRECISION = "changes the model's output"


@dataclass(frozen=True, slots=True)
class Caveat:
    """One way in which a fix changes what is served."""

    text: str
    removes_feature: bool = True
    """Whether something that was asked for is gone, rather than served at a lower precision or a shorter length."""


def caveats_of(edits: Sequence[Edit], before: Settings, after: Settings) -> tuple[Caveat, ...]:
    """Return what is lost when `edits` turn the settings `before` into `after`. Lower speed does not count."""
    removed = dict.fromkeys([*(edit.caveat for edit in edits if edit.caveat), *_removed(before, after)])
    return *map(Caveat, removed), *(Caveat(text, removes_feature=False) for text in _reduced(before, after))


def _removed(before: Settings, after: Settings) -> Iterator[str]:
    if (was := before.disaggregation_mode) not in ("null", now := after.disaggregation_mode):
        yield f"the server is {'a plain one' if now == 'null' else f'a {now} worker'}, not a {was} worker"
    if before.serves_lora and not after.serves_lora:
        yield "no LoRA adapter is served"
    elif not set(before.lora_paths) <= set(after.lora_paths):
        yield "the adapters of --lora-paths are not loaded"
    dropped = set(given_settings(before, _IF_DROPPED)) - set(given_settings(after, _IF_DROPPED))
    dropped -= set() if after.serves_lora else {"lora_target_modules", "max_lora_rank"}
    yield from (text for name, text in _IF_DROPPED.items() if name in dropped)
    yield from (_IF_ADDED[name] for name in given_settings(after, _IF_ADDED) if not given_settings(before, [name]))


def _reduced(before: Settings, after: Settings) -> Iterator[str]:
    if (after.context_length or 2**31) < (before.context_length or 0):
        yield f"the context is {after.context_length:,} tokens, not {before.context_length:,}"
    if after.quantization and not before.quantization:
        yield f"{after.quantization} for the weights {_PRECISION}"
    if before.dtype in ("float", "float32") and after.dtype != before.dtype:
        yield f"a dtype narrower than float32 {_PRECISION}"
    if after.kv_cache_dtype == E4M3 != before.kv_cache_dtype:
        yield f"an FP8 KV cache {_PRECISION}"
    if before.mamba_ssm_dtype == "float32" != after.mamba_ssm_dtype:
        yield f"16-bit recurrent state {_PRECISION}"
