"""Turns the prompts that a caller gives `Engine` into sequences that are ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from core.chat.conversation import Conversation
from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.messages.sampling_params import SamplingParams, for_sample, token_ids
from core.offline.chat_message import MessageWriter
from core.offline.driver import Driver
from core.text.frontend import Frontend, Prompt
from core.text.generation import Generation


class Prompts:
    """Checks, renders and tokenizes prompts. Its arguments are `Engine.generate`'s, and may have any type."""

    def __init__(self, frontend: Frontend, driver: Driver) -> None:
        self._frontend = frontend
        self._driver = driver

    def start_all(
        self, prompts: Any, params: Any, lora_path: str | Sequence[str | None] | None, n: int, chat: Mapping[str, Any]
    ) -> list[Generation]:
        """Start each prompt of a batch. An error says which prompt it is about."""
        self._frontend.check_generates()
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts; put this one in a list", "prompts")
        if isinstance(n, bool) or not isinstance(n, int) or n < 1:
            raise RequestError(f"n must be a whole number from 1, not {n!r}", "n")
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters", "params")
        adapters = [lora_path] * len(prompts) if lora_path is None or isinstance(lora_path, str) else lora_path
        if len(adapters) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(adapters)} adapters", "lora_path")
        generations: list[Generation] = []
        for index, (prompt, own, adapter) in enumerate(zip(prompts, each, adapters, strict=True)):
            try:
                generations += self.start(prompt, own, adapter, n, chat)
            except RequestError as error:
                raise RequestError(f"prompts[{index}]: {error}", error.param, error.status) from error
        return generations

    def start(
        self, given: Any, params: SamplingParams, lora_path: str | None, n: int, chat: Mapping[str, Any]
    ) -> list[Generation]:
        """Tokenize and validate one prompt, compile its grammar if it has one, and return its `n` sequences."""
        self._frontend.check_generates()
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be SamplingParams, not {type(params).__name__}", "params")
        if unknown := chat.keys() - (set(Conversation.__struct_fields__) - {"messages"}):
            raise RequestError(f"{min(unknown)} is neither an argument nor a field of a chat", min(unknown))
        constraint, grammar, turn = Constraint.of(params), None, None
        if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
            prompt, turn = self._frontend.chat(_conversation(given, chat))
            constraint = turn.constraint(params.grammar)
        elif used := [name for name, value in chat.items() if value is not None]:
            raise RequestError(f"{used[0]} applies only to a prompt of chat messages", used[0])
        else:
            is_text = isinstance(given, str)
            prompt = Prompt(self._frontend.tokenizer.encode(given) if is_text else token_ids(given, "prompt"))
        if constraint:
            grammar, vocabulary = self._frontend.compile(constraint)
            self._driver.set_vocabulary(vocabulary)
        adapter = self._frontend.adapters.find(lora_path, "lora_path").id if lora_path else 0
        prompt = msgspec.structs.replace(prompt, adapter=adapter)
        generations = [self._frontend.start(prompt, for_sample(params, index), grammar) for index in range(n)]
        for generation in generations:
            generation.on_take = MessageWriter(turn) if turn else None
        return generations


def _conversation(messages: Sequence[Any], chat: Mapping[str, Any]) -> Conversation:
    fields = {name: value for name, value in chat.items() if value is not None}
    try:
        return msgspec.convert({"messages": messages, **fields}, Conversation)
    except msgspec.ValidationError as error:
        raise RequestError(f"the chat messages are invalid: {error}", "messages") from error
