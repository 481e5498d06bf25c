"""`Engine`: offline inference inside a Python program, without an HTTP server."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import msgspec

from core.chat.conversation import Conversation
from core.chat.template_file import read_template
from core.embedder import Embedder
from core.engine.worker.build import build
from core.errors import CoreError, RefusedError, RequestError, UsageError
from core.grammar.compiler import Constraint
from core.messages.sampling_params import SamplingParams, token_ids
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.adapters import AdapterSpec, checked_adapter
from core.planning.inputs.declarations import flag_objection
from core.planning.inputs.registry import discover
from core.planning.settings import PLAN_ONLY, PRIORITY_SETTINGS, make_settings
from core.text.embedding import Vectors
from core.text.frontend import Frontend, Prompt, TextSettings
from core.text.generation import Generation, Output
from core.utils.paths import add_scripts_to_path

Input = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""One prompt: text, a list of token ids, or a list of chat messages in OpenAI's format."""

_SERVER_ONLY = frozenset(
    {
        "host",
        "port",
        "served_model_name",
        "max_queued_requests",
        "response_store_mb",
        "max_connections",
        "request_read_timeout",
        "watchdog_timeout",
        "drain_timeout",
        "log_requests",
        "incremental_streaming_output",
        "return_original_logprob",
        "enable_priority_scheduling",
        *PRIORITY_SETTINGS,
    }
)


class Engine:
    """Plans and loads a model as `core serve` does, and generates from it in this process, on one device.

    The model runs in the calling thread, and only while a call is waiting for output. Use an engine from one thread at
    a time. If a step is interrupted, as by Ctrl-C, later steps raise `CoreError`: create a new engine.

    Args:
        model_path: A model folder, or a Hugging Face hub id.
        **flags: The flags of `core serve` in snake case, such as `context_length=4096`. Plugins' flags are accepted
            too.

    Raises:
        UsageError: A flag is unknown or invalid, applies only to `core serve` or `core plan`, or asks for more than one
            rank.
        RefusedError: Planning found no valid set of backends. The message is the full report, and no weights have been
            loaded.
        CheckpointError: The model's files cannot be loaded.
        ProbeError: A chosen backend failed its probe, the trial run before the weights load.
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
            if objection := flag_objection(registry.flags[name], value):
                raise UsageError(f"{name} cannot be {value!r}; {objection}")
        settings = make_settings({"model_path": fspath(model_path), **flags}, options, registry.unknown_flag_hint)
        if settings.chat_template:
            read_template(settings.chat_template)  # A bad file is a `UsageError` here, not one more reason to refuse.
        result = run_planner(settings, registry, to_serve=True)
        if result.plan is None:
            raise RefusedError(to_text(result))
        if result.plan.layout.ranks > 1 or result.plan.layout.collectives != "none":
            raise UsageError("an engine runs in this process, on one device; for several ranks, use `core serve`")
        self.plan: Plan = result.plan
        """The frozen plan that this engine runs: its backends, KV cache layout, memory budget and limits."""
        self._frontend = Frontend(self.plan, TextSettings.from_settings(settings), registry.chat_formats)
        if self.plan.model.pooling:
            self._embedder = Embedder(self.plan, self._frontend.embedding)
        else:
            self._loop = build(self.plan)
        self._unfinished: dict[int, Generation] = {}
        self._mid_step = False
        self._download_dir = settings.download_dir

    def generate(
        self,
        prompts: Sequence[Input],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
    ) -> list[Output]:
        """Generate a completion for each prompt, with continuous batching, and return when all have finished.

        Args:
            prompts: A list of prompts. Each is text, a list of token ids, or a list of chat messages in OpenAI's
                format, to which the model's chat template is applied.
            params: One `SamplingParams` for all prompts, or a list with one for each. The default is
                `SamplingParams()`.
            lora_path: The name of a loaded LoRA adapter for all prompts, or a list with one for each. None is the base
                model.

        Returns:
            One `Output` for each prompt, in the same order. A request that the engine had to abort does not raise: its
                `finish_reason` is `"abort"`, and `failure` gives the cause.

        Raises:
            RequestError: A prompt or its parameters are invalid, or exceed the context length. No prompt has run.
        """
        self._frontend.check_generates()
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts; put this one in a list", "prompts")
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters", "params")
        adapters = [lora_path] * len(prompts) if lora_path is None or isinstance(lora_path, str) else lora_path
        if len(adapters) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(adapters)} adapters", "lora_path")
        generations = list(map(self._start, prompts, each, adapters))
        for _ in self._run(generations):
            pass
        return [generation.take() for generation in generations]

    def stream(
        self, prompt: Input, params: SamplingParams | None = None, lora_path: str | None = None
    ) -> Iterator[Output]:
        """Generate one completion, and yield its output as it is produced.

        Generation starts at the first iteration, and closing the iterator early aborts the request. Several streams may
        be open at once: iterating over any one of them advances them all.

        Args:
            prompt: Text, a list of token ids, or a list of chat messages in OpenAI's format.
            params: The sampling parameters. The default is `SamplingParams()`.
            lora_path: The name of a loaded LoRA adapter. None is the base model.

        Returns:
            An iterator of `Output`. Each holds only the text, tokens and logprobs that are new since the previous one,
                and the last has a `finish_reason`.

        Raises:
            RequestError: The prompt or the parameters are invalid, or exceed the context length.
        """
        self._frontend.check_generates()
        generation = self._start(prompt, params or SamplingParams(), lora_path)
        return (generation.take() for _ in self._run([generation]) if generation.has_new_output)

    def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Vectors:
        """Compute an embedding for each input. The model must be an encoder, or be loaded with `is_embedding=True`.

        Args:
            inputs: A list of texts, or of lists of token ids. Token ids get no prompt and no special tokens.
            dimensions: How many leading dimensions to keep. Normalized embeddings are normalized again.
            prompt_name: The name of one of the checkpoint's prompts, such as `"query"`, to put before each text.
            truncate: Whether to cut an input that is longer than the context, as sentence-transformers does.

        Returns:
            A float32 NumPy array, `[inputs, dimensions]`.

        Raises:
            RequestError: An input is invalid or too long, or the model gives no embeddings.
            CoreError: The model's output was not finite.
        """
        self._frontend.embedding.check_embeds(dimensions)
        return self._embedder.embed(inputs, dimensions, prompt_name, truncate)

    def rerank(self, query: str, documents: Sequence[str], truncate: bool = False) -> Vectors:
        """Score each document's relevance to a query, with a cross-encoder or by the cosine of their embeddings.

        Args:
            query: The text to compare the documents with.
            documents: A list of texts.
            truncate: Whether to cut an input that is longer than the context, as sentence-transformers does.

        Returns:
            A float32 NumPy array with a score for each document, in the same order. Higher is more relevant.

        Raises:
            RequestError: A text is invalid or too long, or the model generates.
            CoreError: The model's output was not finite.
        """
        self._frontend.embedding.check_texts(query, documents)
        return self._embedder.rerank(query, documents, truncate)

    def flush_cache(self) -> bool:
        """Empty the prefix cache, so that later prompts are prefilled from the start.

        Returns:
            True if the cache was flushed. False if a stream is still generating, in which case nothing changes.
        """
        if self.plan.model.pooling:
            return True
        self._finish_steps_in_flight()
        return self._loop.flush_cache()

    def load_lora_adapter(self, lora_name: str, lora_path: str | PathLike[str], pinned: bool = False) -> None:
        """Load a LoRA adapter into an engine that was created with `enable_lora` or `lora_paths`.

        Args:
            lora_name: The name by which `generate` and `stream` are to choose the adapter.
            lora_path: A folder that PEFT has saved, or a Hugging Face hub id.
            pinned: Whether the adapter keeps its slot on the device once it has one.

        Raises:
            RequestError: LoRA is off.
            CheckpointError: The adapter cannot be read, or does not fit the model or the limits. Nothing changes.
        """
        names, spec = self._frontend.adapters, AdapterSpec(lora_name, fspath(lora_path), pinned)
        loaded = names.loaded.values()
        adapter = checked_adapter(names.new_id(), spec, self.plan, names.limits, loaded, self._download_dir)
        self._loop.load_adapter(adapter)
        names.loaded[lora_name] = adapter

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Unload a LoRA adapter, and free its memory.

        Raises:
            RequestError: No adapter has this name, or a stream is still generating with it.
        """
        adapter = self._frontend.adapters.find(lora_name, "lora_name")
        if any(each.request.adapter == adapter.id for each in self._unfinished.values()):
            raise RequestError(f"a stream is still generating with the LoRA adapter {lora_name!r}", "lora_name")
        del self._frontend.adapters.loaded[lora_name]
        self._loop.unload_adapter(adapter.id)

    def _finish_steps_in_flight(self) -> None:
        """Finish any step that overlap scheduling launched past the last output, so that the reply gets cached."""
        while not self._unfinished and not self._loop.idle:
            self._step()

    def _start(self, given: Any, params: SamplingParams, lora_path: str | None = None) -> Generation:
        """Tokenize and validate one prompt, and compile its grammar if it has one."""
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
            self._loop.set_vocabulary(vocabulary)
        adapter = self._frontend.adapters.find(lora_path, "lora_path").id if lora_path else 0
        return self._frontend.start(msgspec.structs.replace(prompt, adapter=adapter), params, grammar)

    def _run(self, generations: list[Generation]) -> Iterator[None]:
        """Run steps until these generations finish, yielding after each step. Other open streams advance too."""
        loaded = {0, *(each.id for each in self._frontend.adapters.loaded.values())}
        if not loaded.issuperset(each.request.adapter for each in generations):
            raise RequestError("the stream's LoRA adapter was unloaded before it started", "lora_path")
        self._finish_steps_in_flight()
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
        # An interrupted step leaves pages in the prefix cache that were never written, which would corrupt later
        # output.
        if self._mid_step:
            raise CoreError("this engine was interrupted in the middle of a step; make a new one")
        self._mid_step = True
        if output := self._loop.step():
            for details in output.details.values():
                details.unpack()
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
