"""Verify a model family: serve each of its tiny configs with random weights, and compare with transformers."""

import io
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from core.api.models import ModelDescription, ModelFamily
from core.embedded import Engine
from core.errors import CoreError, UsageError
from core.kernel_checks.causes import NotRun
from core.layers.batch import Batch
from core.layers.model import LanguageModel
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.encoders import TinyEncoder
from core.testing.conformance.reports import Claim, Failure, OfferReport, Report
from core.testing.conformance.towers import tower_checks
from core.testing.models import assert_matches, generate, greedy, plan_for, random_prompt, write_checkpoint
from core.testing.models.families import is_encoder
from core.text.generation import Output

_CHUNK = 48
_FLAGS = {"dtype": "float32", "chunked_prefill_size": _CHUNK, "max_running_requests": 4, "swa_full_tokens_ratio": 1}


class _TinyModel:
    """A tiny checkpoint, the transformers model that wrote it, and the checks that compare core with that model."""

    def __init__(self, folder: Path, config: Mapping[str, Any], device: str) -> None:
        self._folder, self._device = folder, device
        self.oracle = write_checkpoint(folder, config)

    def start(self, **flags: Any) -> Engine:
        return Engine(
            self._folder, device=self._device, skip_tokenizer_init=True, max_total_tokens=512, **_FLAGS, **flags
        )

    @cached_property
    def engine(self) -> Engine:
        return self.start()

    def compare(self, prompts: list[list[int]], outputs: Sequence[Output]) -> None:
        for prompt, output in zip(prompts, outputs, strict=True):
            assert_matches(self.oracle, prompt, output)

    def alone(self) -> None:
        prompts = [random_prompt(21)]
        self.compare(prompts, self.engine.generate(prompts, greedy(prompt_logprobs_from=0)))

    def batched(self) -> None:
        """More requests than can run at once, so that some steps mix prefill with decode."""
        prompts = [random_prompt(length) for length in (1, 5, 40, 16, 17, 2)]
        params = [greedy(length, prompt_logprobs_from=0) for length in (6, 2, 4, 1, 5, 3)]
        self.compare(prompts, self.engine.generate(prompts, params))

    def chunked(self) -> None:
        prompts = [random_prompt(2 * _CHUNK + 1)]
        self.compare(prompts, self.engine.generate(prompts, greedy(3, prompt_logprobs_from=0)))

    def after_a_prefix_hit(self) -> None:
        state = self.engine.plan.kv.state
        first = random_prompt(45 + (state.alignment if state else 0))  # A recurrent state is hit only at a snapshot.
        self.engine.generate([first], greedy(1))
        prompts = [first[:-5] + random_prompt(9)]
        outputs = self.engine.generate(prompts, greedy(3))
        assert outputs[0].cached_tokens, "the prompt's prefix was not found in the cache"
        self.compare(prompts, outputs)

    def with_drafts(self) -> None:
        prompts = [random_prompt(7) * 3, random_prompt(11)]
        self.compare(prompts, self.start(speculative_algorithm="NGRAM").generate(prompts, greedy()))

    def in_deterministic_mode(self) -> None:
        """Compare a request alone with the same request among others, and with its own output scored as a prompt."""
        engine, params = self.start(enable_deterministic_inference=True), greedy(4, prompt_logprobs_from=0)
        prompts = [random_prompt(length) for length in (_CHUNK - 7, 19, 3)]
        (alone,), batched = engine.generate(prompts[1:2], params), engine.generate(prompts, params)
        self.compare(prompts, batched)
        (scored,) = engine.generate([prompts[1] + alone.token_ids], greedy(1, prompt_logprobs_from=len(prompts[1])))
        same = alone.logprobs == batched[1].logprobs and alone.prompt_logprobs == batched[1].prompt_logprobs
        same &= [each.value for each in alone.logprobs] == [each.value for each in scored.prompt_logprobs]
        assert same, "the description says `batch_invariant`, but a request's logprobs depend on its batch"

    def on_two_ranks(self, **flags: Any) -> None:
        prompts = [random_prompt(19), random_prompt(3)]
        self.compare(prompts, generate(plan_for(self._folder, tp_size=2, **_FLAGS, **flags), prompts, greedy(3)))

    def with_dp_attention(self) -> None:
        """Each rank has a prompt of its own length, so the experts work only if they get `Batch.dp_max_tokens`."""
        self.on_two_ranks(dp_size=2, enable_dp_attention=True)

    def in_two_stages(self) -> None:
        if self._described(pp_size=2) is None:
            raise NotRun("this config's layers cannot be cut in two")
        prompts = [random_prompt(19), random_prompt(3)]
        self.compare(prompts, generate(plan_for(self._folder, pp_size=2, **_FLAGS), prompts, greedy(3)))

    def _described(self, **flags: Any) -> ModelDescription | None:
        """Return the family's description of this config, or None if it cannot be planned with these flags."""
        try:
            return plan_for(self._folder, **_FLAGS, **flags).model
        except Exception:
            return None

    def checks(self, machine: Machine) -> Iterator[tuple[str, Callable[[], None]]]:
        """Yield each check that applies to this model, by name. Those of the text model come first."""
        described = self._described()  # If there is none, the first check says why.
        for name, check in {**_CHECKS, **(_EXPERT_CHECKS if described and described.experts else {})}.items():
            yield name, partial(check, self)
        if described and described.pipelined:
            yield "in two pipeline stages", self.in_two_stages
        if self._described(device=self._device, enable_deterministic_inference=True):
            yield "in deterministic mode", self.in_deterministic_mode
        yield from tower_checks(self._folder, self.oracle, machine.host, _FLAGS)

    def layer_inputs(self) -> None:
        """Compare what the layers give to `capture` with transformers' hidden states, on both of two ranks."""
        prompt, captured = random_prompt(13), []
        with torch.no_grad():
            *inputs, _ = self.oracle(torch.tensor([prompt]), output_hidden_states=True).hidden_states
        # A model with several residual streams reports them all. A draft reads the mean of hyper-connections' streams,
        # which follow the tokens' axis, and the first of Gemma 3n's, which precede it.
        inputs = [each.mean(dim=-2) if each.shape[-3] == len(prompt) else each for each in inputs]
        expected = torch.cat([each.flatten(0, -3)[0] for each in inputs], dim=1)

        class Capturing(LanguageModel):
            def __call__(self, tokens: Tensor, batch: Batch, _: Sequence[int]) -> tuple[Tensor, Tensor]:
                hidden_states, layer_inputs = super().__call__(tokens, batch, range(len(inputs)))
                if tokens.tolist() == prompt:
                    captured.append(layer_inputs)
                return hidden_states, hidden_states

            def for_tokens(self, indices: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
                return self(tokens, batch, ())[0][indices]

        with patch("core.engine.worker.startup.build.LanguageModel", Capturing):
            generate(plan_for(self._folder, tp_size=2, **_FLAGS), [prompt], greedy(1))
        torch.testing.assert_close(captured, [expected] * 2, atol=1e-3, rtol=1e-3)


_CHECKS: Mapping[str, Callable[[_TinyModel], None]] = {
    "alone": _TinyModel.alone,
    "batched": _TinyModel.batched,
    "chunked": _TinyModel.chunked,
    "after a prefix hit": _TinyModel.after_a_prefix_hit,
    "with n-gram drafts": _TinyModel.with_drafts,
    "on two CPU ranks": _TinyModel.on_two_ranks,
    "layer inputs for EAGLE3": _TinyModel.layer_inputs,
}
_EXPERT_CHECKS = {"with DP attention": _TinyModel.with_dp_attention}


def verify_family(machine: Machine, family: ModelFamily, only: int | None, deadline: float | None) -> Report:
    """Run every check on each of a family's tiny configs, or on the one numbered `only`. A check is one case."""
    if only is not None and not 1 <= only <= len(family.tiny_configs):
        raise UsageError(f"the family {family.name} has no tiny config {only}; it has {len(family.tiny_configs)}")
    reports, untried, finished = [], list(family.architectures), True
    for number, (name, config) in enumerate(family.tiny_configs.items(), 1):
        if only not in (None, number):
            continue
        if deadline is not None and time.monotonic() >= deadline:
            reports.append(OfferReport(number, name, "time ran out"))
            finished = False
            continue
        command = f"core verify family:{family.name} --offer {number}{'' if machine.has_gpu else ' --device cpu'}"
        # Each config loads several engines, whose progress bars would bury the report.
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            try:
                kind = TinyEncoder if is_encoder(config) else _TinyModel
                model = kind(Path(folder), config, "cuda" if machine.has_gpu else "cpu")
            except Exception as error:
                failure = Failure("transformers cannot build this config", _cause(error), command)
                reports.append(OfferReport(number, name, failures=[failure]))
                continue
            if (architecture := type(model.oracle).__name__) in family.architectures:
                reports.append(_run_checks(machine, model, number, f"{name}, a {architecture}", command))
                # A config lists `architectures` if the publisher's name for the class differs from transformers'.
                untried = [each for each in untried if each not in (architecture, *config.get("architectures", ()))]
            else:
                reports.append(OfferReport(number, name, f"it is a {architecture}, which this family does not serve"))
    if family.fallback and not family.tiny_configs:
        reports.append(OfferReport(1, "any architecture", "a fallback has no tiny configs of its own"))
    if untried and only is None and finished:
        reports.append(OfferReport(len(reports) + 1, "missing", f"no tiny config is a {' or a '.join(untried)}"))
    libraries = machine.host.versions_of([])
    return Report(f"family:{family.name}", str(machine.host.device), libraries, reports, finished)


def _run_checks(
    machine: Machine, model: _TinyModel | TinyEncoder, number: int, summary: str, command: str
) -> OfferReport:
    claims, failures = list[Claim](), list[Failure]()
    for name, check in model.checks(machine):
        if claims and claims[0].status == "failed":
            claims.append(Claim(name, "not run", reason="it is already wrong alone"))
            continue
        try:
            check()
        except NotRun as reason:
            claims.append(Claim(name, "not run", reason=str(reason)))
        except Exception as error:
            claims.append(Claim(name, "failed"))
            failures.append(Failure(name, _cause(error), command))
            vars(model).pop("engine", None)  # It may have stopped in the middle of a step.
        else:
            claims.append(Claim(name, "passed"))
    passed = sum(each.status == "passed" for each in claims)
    return OfferReport(number, summary, passed=passed, claims=claims, failures=failures)


def _cause(error: Exception) -> str:
    """Describe a mismatch or a refusal by its message, and any other exception also by where it was raised."""
    if isinstance(error, AssertionError | CoreError):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-3)).strip()
