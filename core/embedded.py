"""`Engine`: offline inference inside a Python program, without an HTTP server."""

import sys
from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from os import PathLike, fspath
from typing import Any, Self

from core.engine.worker.loop import EngineLoop
from core.engine.worker.startup.build import build, select_device
from core.errors import RefusedError, RequestError, UsageError
from core.messages.control import Flush, Flushed, LoadAdapter, UnloadAdapter
from core.messages.sampling_params import SamplingParams
from core.offline.asynchronous import AsyncCalls
from core.offline.driver import Driver
from core.offline.embedder import Embedder
from core.offline.flags import engine_settings
from core.offline.prompts import Prompts
from core.offline.ranks import RankProcesses
from core.offline.training import Trainable
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.model.adapters import AdapterSpec, checked_adapter
from core.planning.inputs.plugins.registry import discover
from core.text.embedding import Vectors
from core.text.frontend import Frontend, TextSettings
from core.text.generation import Generation, Output
from core.utils.paths import add_scripts_to_path
from core.utils.progress import progress

Input = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""One prompt: text, a list of token ids, or a list of chat messages in OpenAI's format."""


class Engine(Trainable):
    """Plans and loads a model as `core serve` does, and generates from it without a server.

    On one device, the model runs in this process, and only while a call is waiting for output. With several ranks, each
    has a process of its own, until `shutdown` or the end of a `with` block. Generate from one thread at a time, or from
    any number of coroutines of one event loop. If a step is interrupted, as by Ctrl-C, later steps raise `CoreError`:
    create a new engine.

    Args:
        model_path: A model folder, or a Hugging Face hub id.
        **flags: The flags of `core serve` in snake case, such as `context_length=4096`. Plugins' flags are accepted
            too.

    Raises:
        UsageError: A flag is unknown or invalid, applies only to `core serve` or `core plan`, or asks for more than one
            node.
        RefusedError: Planning found no valid set of backends. The message is the full report, and no weights have been
            loaded.
        CheckpointError: The model's files cannot be loaded.
        ProbeError: A chosen backend failed its probe, the trial run before the weights load.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        add_scripts_to_path()
        registry = discover()
        settings = engine_settings(fspath(model_path), flags, registry)
        result = run_planner(settings, registry, to_serve=True)
        if result.plan is None:
            raise RefusedError(to_text(result))
        if (layout := result.plan.layout).nodes > 1:
            raise UsageError("an engine runs on one node; for several, use `core serve`")
        self.plan: Plan = result.plan
        """The frozen plan that this engine runs: its backends, KV cache layout, memory budget and limits."""
        self._frontend = Frontend(self.plan, TextSettings.from_settings(settings), registry.chat_formats)
        loop: EngineLoop | RankProcesses | None = None
        is_local = layout.ranks == 1 and layout.collectives == "none"
        if self.plan.model.pooling:
            if not is_local:
                raise UsageError("an engine embeds on one device; for several ranks, use `core serve`")
            self._embedder = Embedder(self.plan, self._frontend.embedding)
        elif is_local:
            loop = build(self.plan)
        else:
            loop = RankProcesses(self.plan, settings.log_level, settings.watchdog_timeout)
        super().__init__(Driver(loop, settings.weight_version), result)
        self._prompts = Prompts(self._frontend, self._driver)
        self._async = AsyncCalls(self._driver, partial(select_device, self.plan, 0) if is_local else None)
        self._download_dir = settings.download_dir

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the ranks' processes, if there are any, and let go of the model. Later calls raise `CoreError`."""
        self._driver.close()
        if self.plan.model.pooling:
            self._embedder.close()

    def generate(
        self,
        prompts: Sequence[Input],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        *,
        n: int = 1,
        use_tqdm: bool | None = None,
        **chat: Any,
    ) -> list[Output]:
        """Generate a completion for each prompt, with continuous batching, and return when all have finished.

        Args:
            prompts: A list of prompts. Each is text, a list of token ids, or a list of chat messages in OpenAI's
                format, to which the model's chat template is applied.
            params: One `SamplingParams` for all prompts, or a list with one for each. The default is
                `SamplingParams()`.
            lora_path: The name of a loaded LoRA adapter for all prompts, or a list with one for each. None is the base
                model.
            n: The number of completions of each prompt. With a `seed`, each takes the next one.
            use_tqdm: Whether to show a progress bar. By default there is one for several completions, on a terminal.
            **chat: Fields of OpenAI's chat request that apply to every chat, such as `tools`, `tool_choice`,
                `reasoning_effort` and `chat_template_kwargs`. The parsed reply is in `Output.message`.

        Returns:
            `n` outputs for each prompt, in the order of the prompts. A request that the engine had to abort does not
                raise: its `finish_reason` is `"abort"`, and `failure` gives the cause.

        Raises:
            RequestError: A prompt or its parameters are invalid, or exceed the context length. The message starts with
                the prompt's index, and no prompt has run.
        """
        generations = self._prompts.start_all(prompts, params, lora_path, n, chat)
        is_shown = sys.stderr.isatty() and len(generations) > 1 if use_tqdm is None else use_tqdm
        with (
            progress("Generating", total=len(generations), unit="reply", disable=not is_shown) as bar,
            closing(self._run(generations)) as steps,
        ):
            for _ in steps:
                if is_shown:
                    bar.update(sum(each.finished for each in generations) - bar.n)
        return [generation.take() for generation in generations]

    def stream(
        self, prompt: Input, params: SamplingParams | None = None, lora_path: str | None = None, **chat: Any
    ) -> Iterator[Output]:
        """Generate one completion, and yield its output as it is produced.

        Generation starts at the first iteration, and closing the iterator early aborts the request. Several streams may
        be open at once: iterating over any one of them advances them all.

        Args:
            prompt: Text, a list of token ids, or a list of chat messages in OpenAI's format.
            params: The sampling parameters. The default is `SamplingParams()`.
            lora_path: The name of a loaded LoRA adapter. None is the base model.
            **chat: As for `generate`.

        Returns:
            An iterator of `Output`. Each holds only the text, tokens and logprobs that are new since the previous one,
                and the last has a `finish_reason`.

        Raises:
            RequestError: The prompt or the parameters are invalid, or exceed the context length.
        """
        (generation,) = self._prompts.start(prompt, params or SamplingParams(), lora_path, 1, chat)
        return (generation.take() for _ in self._run([generation]) if generation.has_new_output)

    async def async_generate(
        self,
        prompts: Sequence[Input],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        *,
        n: int = 1,
        **chat: Any,
    ) -> list[Output]:
        """Like `generate`, without blocking the event loop. Concurrent calls share batches, and cancelling aborts.

        While such calls are open, run a method that blocks, such as `update_weights`, with `asyncio.to_thread`.
        """
        start = partial(self._prompts.start_all, prompts, params, lora_path, n, chat)
        async with aclosing(self._async.updates(start, streams=False)) as updates:
            outputs = {index: output async for update in updates for index, output in update}
        return [outputs[index] for index in range(len(outputs))]

    async def async_stream(
        self, prompt: Input, params: SamplingParams | None = None, lora_path: str | None = None, **chat: Any
    ) -> AsyncIterator[Output]:
        """Like `stream`, as an asynchronous iterator."""
        start = partial(self._prompts.start, prompt, params or SamplingParams(), lora_path, 1, chat)
        async with aclosing(self._async.updates(start, streams=True)) as updates:
            async for update in updates:
                for _, output in update:
                    yield output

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
        self._driver.finish_steps_in_flight()
        return all(isinstance(each, Flushed) and each.done for each in self._driver.control(Flush()))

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
        self._driver.control(LoadAdapter(adapter))
        names.loaded[lora_name] = adapter

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Unload a LoRA adapter, and free its memory.

        Raises:
            RequestError: No adapter has this name, or a stream is still generating with it.
        """
        adapter = self._frontend.adapters.find(lora_name, "lora_name")
        if any(each.request.adapter == adapter.id for each in list(self._driver.unfinished.values())):
            raise RequestError(f"a stream is still generating with the LoRA adapter {lora_name!r}", "lora_name")
        del self._frontend.adapters.loaded[lora_name]
        self._driver.control(UnloadAdapter(adapter.id))

    @property
    def _loop(self) -> EngineLoop | RankProcesses:
        return self._driver.loop

    def _run(self, generations: list[Generation]) -> Generator[None, None, None]:
        """Run steps until these generations finish, yielding after each step. Other open streams advance too."""
        loaded = {0, *(each.id for each in self._frontend.adapters.loaded.values())}
        if not loaded.issuperset(each.request.adapter for each in generations):
            raise RequestError("the stream's LoRA adapter was unloaded before it started", "lora_path")
        yield from self._driver.run(generations)
