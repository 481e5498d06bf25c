"""`Service`, the state that all routes share, and helpers for reading and tokenizing their prompts."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from fastapi import Request

from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.messages import Vocabulary
from core.plan import Plan
from core.planning.explain.result import PlanningResult
from core.planning.inputs.machine.host import usable_cores
from core.planning.inputs.model.updates import UpdateChecker
from core.server.client.adapters import AdapterLoader
from core.server.client.compile_queue import CompileQueue
from core.server.client.dispatcher import Dispatcher
from core.server.client.limits import MAX_PROMPT_CHARACTERS, check_characters, check_sequence_count
from core.server.client.rollouts import Rollouts
from core.server.client.threads import SizedPools
from core.text.frontend import Frontend

# Work on fewer characters or tokens than this runs inline, which is faster than waking a thread.
_THREADED_FROM = 4096
_POOLS = SizedPools(usable_cores())

Result = TypeVar("Result")


@dataclass
class Service:
    """Everything that a route needs to serve requests. It is created only once the model is ready."""

    planning: PlanningResult
    plan: Plan
    frontend: Frontend
    dispatcher: Dispatcher
    kv_tokens: int
    """The size of each DP rank's KV pool, in tokens."""
    started: int
    """When the server became ready, in Unix time."""
    adapter_loader: AdapterLoader = field(init=False)

    def __post_init__(self) -> None:
        self.dispatcher.on_close = self.frontend.stop_compiling
        self.adapter_loader = AdapterLoader(self.plan, self.frontend.adapters, self.dispatcher, self.planning.settings)

    @cached_property
    def _compile_queue(self) -> CompileQueue[tuple[str, Vocabulary]]:
        return CompileQueue(self.frontend.compile)

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.dispatcher)

    @cached_property
    def update_checker(self) -> UpdateChecker:
        return self.planning.update_checker()

    @property
    def model_name(self) -> str:
        return self.planning.settings.served_model_name or self.planning.settings.model_path

    @property
    def drafts_per_step(self) -> int:
        """The number of draft tokens that each speculative step verifies, or 0 without speculative decoding."""
        return self.plan.speculation.need.draft_tokens - 1 if self.plan.speculation else 0

    @property
    def all_kv_tokens(self) -> int:
        """The total size of all DP ranks' KV pools, in tokens."""
        return self.kv_tokens * self.plan.layout.replicas * self.plan.layout.attention_dp

    @property
    def all_state_slots(self) -> int:
        """The number of slots in all DP ranks' pools of recurrent state, or 0 if the model has none."""
        state, layout = self.plan.kv.state, self.plan.layout
        return state.slots * layout.replicas * layout.attention_dp if state else 0

    @property
    def all_host_tokens(self) -> int:
        """The tokens that all DP ranks' host tiers can hold, or 0 if there is no such tier."""
        kv, layout = self.plan.kv, self.plan.layout
        return kv.host.pages * kv.page_size * layout.replicas * layout.attention_dp if kv.host else 0

    def check_model(self, name: str | None, lora_path: str | None = None) -> int:
        """Check a request's `model` and `lora_path`. Returns the id of their LoRA adapter, or 0 for the base model.

        `model` names an adapter as `BASE:ADAPTER`, or by the adapter's name alone, as `/v1/models` lists it.
        """
        adapters, base = self.frontend.adapters, self.model_name
        by_path = adapters.find(lora_path, "lora_path").id if lora_path else 0
        if name is None or name == base:
            return by_path
        if name not in adapters.loaded and not name.startswith(f"{base}:"):
            raise RequestError(f"the model {name!r} is not served here; {base!r} is", "model", 404)
        by_name = adapters.find(name if name in adapters.loaded else name.removeprefix(f"{base}:"), "model", 404).id
        if by_path not in (0, by_name):
            raise RequestError("model and lora_path name different LoRA adapters", "lora_path")
        return by_name

    async def tokenize(self, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        return await off_loop(len(prompt), lambda: self.frontend.encode(prompt, add_special_tokens))

    async def compile(self, constraint: Constraint | None) -> str | None:
        """Compile a constraint to a grammar in a thread, and make sure that the engine has the vocabulary for it."""
        if constraint is None:
            return None
        try:
            compiled = self.frontend.cached_grammar(constraint) or await self._compile_queue.compile(constraint)
        except RequestError:
            # If shutdown killed the compilation, report that instead of blaming the grammar.
            self.dispatcher.check_open()
            raise
        grammar, vocabulary = compiled
        self.dispatcher.send_vocabulary(vocabulary)
        return grammar


async def off_loop(size: int, work: Callable[[], Result]) -> Result:
    """Run `work` in a thread, off the event loop, unless its `size` in characters or tokens is small."""
    return work() if size < _THREADED_FROM else await _POOLS.run(size, work)


def service_of(request: Request) -> Service:
    """Return the app's `Service`, or raise a 503 `RequestError` while the model is still loading."""
    starting: asyncio.Future[Service] = request.app.state.service
    if not starting.done():
        raise RequestError("the model is still loading", status=503)
    return starting.result()


def split_prompts(given: Any, param: str, takes_text: bool = True) -> list[Any]:
    """Normalize a prompt field to a list of prompts. It may be one text or list of token ids, or a list of those."""

    def is_prompt(item: Any) -> bool:
        return takes_text if isinstance(item, str) else isinstance(item, list) and set(map(type, item)) <= {int}

    prompts = [given] if is_prompt(given) else given
    check_sequence_count(len(prompts) if isinstance(prompts, list) else 1, param)
    if not isinstance(prompts, list) or not (prompts[0] is given or all(map(is_prompt, prompts))):
        one = "text or a list of token ids" if takes_text else "a list of token ids"
        raise RequestError(f"{param} must be {one}, or a list of those", param)
    check_characters((each for each in prompts if isinstance(each, str)), MAX_PROMPT_CHARACTERS, param)
    return prompts
