"""The engine inside a Python program."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import msgspec

from core.chat.conversation import Conversation
from core.engine.worker.build import build
from core.errors import CoreError, RefusedError, RequestError, UsageError
from core.grammar.compiler import Constraint
from core.messages.sampling_params import SamplingParams, token_ids
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.registry import discover
from core.planning.settings import PLAN_ONLY, make_settings
from core.text.frontend import Frontend, Prompt, TextSettings
from core.text.generation import Generation, Output
from core.utils.paths import add_scripts_to_path

Input = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""

_SERVER_ONLY = frozenset(
    {
        "host",
        "port",
        "served_model_name",
        "max_queued_requests",
        "watchdog_timeout",
        "drain_timeout",
        "log_requests",
        "incremental_streaming_output",
    }
)


class Engine:
    """Negotiates and loads a model as `core serve` does. Keywords are that command's flags, in snake case.

    A stack that is refused raises `CoreError` with the report, before any weights load. The model runs in the
    calling thread while a call is waiting for it; use an engine from one thread at a time.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        add_scripts_to_path()
        registry = discover()
        options = {name: flags.pop(name) for name in registry.flags if name in flags}
        if hypothetical := PLAN_ONLY & flags.keys():
            raise UsageError(f"{min(hypothetical)} is for `core plan`; an engine runs on this host as it is")
        if unused := _SERVER_ONLY & flags.keys():
            raise UsageError(f"{min(unused)} is for `core serve`; an engine has no HTTP server")
        for name, value in options.items():
            if value not in (choices := registry.flags[name].choices):
                raise UsageError(f"{name} cannot be {value!r}; it takes {', '.join(choices)}")
        settings = make_settings({"model_path": fspath(model_path), **flags}, options, registry.unknown_flag_hint)
        result = run_planner(settings, registry, to_serve=True)
        if result.plan is None:
            raise RefusedError(to_text(result))
        if result.plan.layout.ranks > 1 or result.plan.layout.collectives != "none":
            raise UsageError("an engine runs in this process, on one device; for several ranks, use `core serve`")
        self.plan: Plan = result.plan
        self._frontend = Frontend(self.plan, TextSettings.among(settings))
        self._loop = build(self.plan)
        self._unfinished: dict[int, Generation] = {}
        self._mid_step = False

    def generate(
        self, prompts: Sequence[Input], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Output]:
        """Complete the prompts together, under one set of parameters or under one each."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts; put this one in a list", "prompts")
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters", "params")
        generations = list(map(self._start, prompts, each))
        for _ in self._run(generations):
            pass
        return [generation.take() for generation in generations]

    def stream(self, prompt: Input, params: SamplingParams | None = None) -> Iterator[Output]:
        """Yield a completion piece by piece. Closing the iterator early aborts the request."""
        generation = self._start(prompt, params or SamplingParams())
        return (generation.take() for _ in self._run([generation]) if generation.has_news)

    def flush_cache(self) -> bool:
        """Forget all cached prefixes. Returns False, and does nothing, while a stream is open."""
        while not self._unfinished and not self._loop.idle:
            self._step()
        return self._loop.flush_cache()

    def _start(self, given: Any, params: SamplingParams) -> Generation:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be SamplingParams, not {type(params).__name__}", "params")
        constraint, grammar = Constraint.of(params), None
        if isinstance(given, str):
            prompt = Prompt(self._frontend.tokenizer.encode(given))
        elif isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
            prompt, turn = self._frontend.chat(_conversation(given))
            constraint = turn.constraint(params.grammar)
        else:
            prompt = Prompt(token_ids(given, "prompt"))
        if constraint:
            grammar, vocabulary = self._frontend.compile(constraint)
            self._loop.learn(vocabulary)
        return self._frontend.start(prompt, params, grammar)

    def _run(self, generations: list[Generation]) -> Iterator[None]:
        """Yield after every step, until these are finished. Other open streams advance too."""
        try:
            for generation in generations:
                self._unfinished[generation.request.id] = generation
                self._loop.add(generation.request)
            for generation in generations:
                while not generation.finished:
                    self._step()
                    yield
            yield
        finally:
            for generation in generations:
                self._drop(generation.request.id)

    def _step(self) -> None:
        # Half a step leaves pages in the cache that were never written, and later text would be wrong.
        if self._mid_step:
            raise CoreError("this engine was interrupted in the middle of a step; make a new one")
        self._mid_step = True
        if output := self._loop.step():
            for request_id in output.tokens.keys() | output.details.keys():
                generation = self._unfinished[request_id]
                generation.add(output.tokens.get(request_id, []), output.details.get(request_id))
                if generation.finished:
                    self._drop(request_id)
        self._mid_step = False

    def _drop(self, request_id: int) -> None:
        if self._unfinished.pop(request_id, None):
            self._loop.abort(request_id)


def _conversation(messages: Sequence[Any]) -> Conversation:
    try:
        return msgspec.convert({"messages": messages}, Conversation)
    except msgspec.ValidationError as error:
        raise RequestError(f"the chat messages are invalid: {error}", "messages") from error
