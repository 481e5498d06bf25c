"""Check a speculative worker on a real engine, against the same model on a CPU in float32 without speculation.

Core verifies draft tokens, so a bad one only costs time. But a worker is given core's own tensors, and its tree becomes
the target's attention mask. It can change the output by writing to those tensors, or by building a malformed tree.
"""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from msgspec.structs import replace

from core.api import SpeculativeBackend, SpeculativeNeed
from core.embedded import Engine
from core.kernel_checks.causes import NotRun, blaming
from core.messages.sampling_params import SamplingParams
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import Check
from core.testing.conformance.checks.tiny_models import write_models
from core.text.generation import Output

_VOCABULARY = 16
"""The tiny models' vocabulary size. It is so small that a random draft is often right."""
_LOGPROB_TOLERANCES = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.2}
_NEW_TOKENS = 20
_ROUNDS = 4
_CONTEXT_LENGTHS = {False: 512, True: 4200}
"""The engine's context length, keyed by whether the case has large batches."""
_MANY_REQUESTS = 67
_FEW_DRAFT_TOKENS = 8


def worker_checks(case: Case) -> Iterator[Check]:
    """Generate with the case's worker, and yield the checks of what it produced."""
    need = cast(SpeculativeNeed, case.need)
    with engines(case, need) as (engine, plain):
        prompts, outputs = [], []
        for seed in range(_ROUNDS):
            prompts += (batch := requests(need, seed))[0]
            outputs += engine.generate(*batch)
            if any(each.accepted_draft_tokens for each in outputs):
                break
        lossless = _scored(plain, need, prompts, outputs)
        large = list(_large_checks(engine, plain, need, lossless)) if case.has_large_batches else []

    def useful() -> None:
        if not any(each.accepted_draft_tokens for each in outputs):
            raise AssertionError(
                f"no draft token was accepted in {len(outputs)} requests, over a vocabulary of {_VOCABULARY}"
            )

    def replayed() -> None:
        if not engine.plan.graph_batch_sizes:
            raise NotRun("it takes a GPU")
        lossless()

    yield "lossless output", lossless
    yield "some draft tokens are accepted", useful
    if case.design.offer.graph == "device_lengths":
        yield "graph replay", replayed
    yield from large
    if cast(SpeculativeBackend, case.design.installed.backend).adaptive:
        yield "shortened and skipped drafts", partial(_check_adaptive, case, need)


def _check_adaptive(case: Case, need: SpeculativeNeed) -> None:
    """Check the output of an engine that varies the drafts' length.

    Whatever the timings, it tries every length when it first meets a batch size, so a lone request takes them all.
    """
    cause = "the backend declares `adaptive`, so it must implement propose_chain, and take any depth in after_verify"
    prompts, params = requests(need, 0)
    with blaming(cause), engines(case, need, "adaptive") as (engine, plain):
        outputs = engine.generate(prompts[:1], replace(params[0], max_tokens=4 * need.depth + 4))
        outputs += engine.generate(prompts[1:], params[1:])
        _scored(plain, need, prompts, outputs)()


def _large_checks(engine: Engine, plain: Engine, need: SpeculativeNeed, control: Callable[[], None]) -> Iterator[Check]:
    """Yield checks of requests at the limits of the worker's `BuildContext`. `control` checks ordinary requests."""
    context, most, rng = engine.plan.context_length, engine.plan.max_sequences, random.Random(0)

    def trial(lengths: list[int], new_tokens: int, cause: str) -> Callable[[], None]:
        prompts = [rng.choices(range(_vocabulary(need)), k=length) for length in lengths]
        with blaming(cause):
            outputs = engine.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, logprobs=0))
        return blaming(cause, control)(_scored(plain, need, prompts, outputs))

    cause = f"the worker fails with {most} requests at once: request indices run up to BuildContext.max_sequences"
    yield "every request index in use", trial([1 + n % 5 for n in range(most)], 6, cause)
    cause = (
        f"the worker fails on a request that fills the context of {context:,} tokens: size it for "
        "BuildContext.context_length, and for the draft tokens that reach past that"
    )
    yield "a request that fills the context", trial([context - _NEW_TOKENS], _NEW_TOKENS, cause)


def _scored(
    plain: Engine, need: SpeculativeNeed, prompts: list[list[int]], outputs: list[Output]
) -> Callable[[], None]:
    """Score the outputs without speculation, and return the check that they are lossless."""
    texts = [prompt + each.token_ids for prompt, each in zip(prompts, outputs, strict=True)]
    scoring = [SamplingParams(max_tokens=0, logprobs=1, prompt_logprobs_from=len(each) - 1) for each in prompts]
    scored = plain.generate(texts, scoring)

    def lossless() -> None:
        for index, (output, reference) in enumerate(zip(outputs, scored, strict=True)):
            _compare(output, reference, index, _LOGPROB_TOLERANCES[need.dtype])

    return lossless


@contextmanager
def engines(case: Case, need: SpeculativeNeed, draft_length: str = "fixed") -> Iterator[tuple[Engine, Engine]]:
    """Start an engine with the case's worker, and one without speculation. All other backends are core's own.

    Drafts are whole by default, since a random one would soon be skipped, and so go untested.
    """
    machine, worker = case.design.machine, case.design.installed
    others = [
        each for each in machine.registry.backends if each.plugin != CORE_DISTRIBUTION or each.kind == worker.kind
    ]
    context = _CONTEXT_LENGTHS[case.has_large_batches]
    # A GPU would capture a graph for each batch size, and a CPU is slow to verify many large trees.
    is_crowded = case.has_large_batches and not machine.has_gpu and need.draft_tokens <= _FEW_DRAFT_TOKENS
    shared: dict[str, Any] = {
        "exclude_backend": [each.id for each in others if each != worker],
        "skip_tokenizer_init": True,
        "max_total_tokens": context + 1536,
    }
    speculating = shared | {
        "device": "cuda" if machine.has_gpu else "cpu",
        "dtype": need.dtype,
        "speculative_algorithm": need.algorithm,
        "speculative_num_steps": need.steps,
        "speculative_eagle_topk": need.top_k,
        "speculative_num_draft_tokens": need.draft_tokens,
        "speculative_draft_length": draft_length,
        "disable_overlap_schedule": not need.overlap,
        # The small limits make the engine reuse request indices, and prefill each prompt in several chunks.
        "max_running_requests": _MANY_REQUESTS if is_crowded else 4,
        "chunked_prefill_size": 1024 if is_crowded else 16,
    }
    with TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):  # Without the progress bars.
        draft = write_models(Path(folder), need.draft_kind, _vocabulary(need), speculating, machine.registry, context)
        engine = Engine(folder, **speculating, **case.options, speculative_draft_model_path=draft and str(draft))
        yield engine, Engine(folder, **shared, device="cpu")


def requests(need: SpeculativeNeed, seed: int) -> tuple[list[list[int]], list[SamplingParams]]:
    """Return prompts and their parameters. The even ones are greedy, and the last shares a prefix with the first."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(_vocabulary(need)), k=length) for length in (37, 1, 9, 18, 5)]
    prompts.append(prompts[0][:34])
    params = [
        SamplingParams(max_tokens=_NEW_TOKENS - n, temperature=n % 2, seed=n, logprobs=0) for n in range(len(prompts))
    ]
    return prompts, params


def _vocabulary(need: SpeculativeNeed) -> int:
    return max(_VOCABULARY, need.top_k)


def _compare(output: Output, reference: Output, request: int, tolerance: float) -> None:
    """Compare each token given those before it, so that a near tie which rounding flips does not count."""
    expected = reference.prompt_logprobs[-len(output.token_ids) :]
    for place, (own, plain) in enumerate(zip(output.logprobs, expected, strict=True)):
        where, (best, highest), value = f"token {place} of request {request}", plain.top[0], plain.value or 0.0
        if request % 2 == 0 and value < highest - tolerance:
            raise AssertionError(f"{where} is {plain.token}, but the target's greedy choice is {best}")
        if not abs((own.value or 0.0) - value) <= tolerance:
            raise AssertionError(f"{where} has the logprob {own.value:.3f}, but the target gives {value:.3f}")
