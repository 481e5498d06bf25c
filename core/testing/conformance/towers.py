"""Verify a family's vision and audio towers on a tiny model, against transformers' processors and model."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from core.api import CPU
from core.api.models import ModelDescription, Tower
from core.embedded import Engine
from core.engine.worker.startup.towers import Encoders
from core.kernel_checks.causes import NotRun
from core.planning.inputs.machine.host import Host
from core.testing.kernels import context
from core.testing.models import generate, greedy, plan_for, random_prompt
from core.testing.models.checkpoints import without_timm
from core.testing.models.media import PROCESSOR_KEYS, MediaOracle, picture, sound, spelled, user_message
from core.text.frontend import Prompt
from core.text.generation import Output

_SIZES = (50, 22), (17, 41), (5, 2)
_SECONDS = 0.5, 0.3, 0.1


def tower_checks(
    folder: Path, oracle: Any, host: Host, flags: Mapping[str, Any]
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the checks of each of a tiny checkpoint's towers, by name. They replace its tokenizer."""
    if not any(hasattr(oracle.config, f"{word}_config") for word in ("vision", "audio")):
        return
    try:
        model = plan_for(folder, **flags).model
    except Exception:  # The checks of the text model say why.
        return
    if not model.towers:
        yield "towers", partial(_has_none, folder, flags)
    for tower in model.towers:
        own = _TinyTower(folder, oracle, host, flags, model, tower)
        for name, check in _CHECKS.items():
            yield f"{tower.kind} {name}", partial(own.run, check)


def _has_none(folder: Path, flags: Mapping[str, Any]) -> None:
    """Fail with the refusal if `describe_towers` raised an error, which also leaves a model without towers."""
    plan_for(folder, **flags, enable_multimodal=True)
    raise NotRun("the family serves this model for text only")


class _TinyTower:
    """One tower of a tiny checkpoint, and the checks that compare it with transformers."""

    oracle: MediaOracle

    def __init__(
        self, folder: Path, oracle: Any, host: Host, flags: Mapping[str, Any], model: ModelDescription, tower: Tower
    ) -> None:
        self._folder, self._model, self._host, self._tower = folder, oracle, host, tower
        self._flags = {**flags, "enable_multimodal": True, "page_size": 4, "max_total_tokens": 1024}
        if any(site.bidirectional for site in model.attentions):  # A chunk must then hold a whole image.
            self._flags["chunked_prefill_size"] = max(flags["chunked_prefill_size"], *(t.tokens for t in model.towers))

    def run(self, check: Callable[["_TinyTower"], None]) -> None:
        settings, key = self._folder / "preprocessor_config.json", PROCESSOR_KEYS[self._tower.kind]
        if not settings.exists() or key not in json.loads(settings.read_text()):
            raise NotRun(f"the tiny config has no preprocessor_config with a {key}")
        if absent := [name for name in self._tower.libraries if not self._host.version(name)]:
            raise NotRun(f"it needs {' and '.join(absent)}")
        self.oracle = MediaOracle(self._folder, self._model, [self._tower])
        try:
            with without_timm():  # As when the checkpoint was written.
                check(self)
        except Exception:
            vars(self).pop("engine", None)  # It may have stopped in the middle of a step.
            raise

    @cached_property
    def engine(self) -> Engine:
        return Engine(self._folder, device="cpu" if self._host.device.architecture == CPU else "cuda", **self._flags)

    def sample(self, seed: int, size: int = 0) -> Any:
        return picture(seed, _SIZES[size]) if self._tower.kind == "image" else sound(seed, _SECONDS[size])

    def compare(self, *messages: Sequence[Any], **params: Any) -> list[Output]:
        outputs = self.engine.generate([[user_message(*parts)] for parts in messages], greedy(3, **params))
        for parts, output in zip(messages, outputs, strict=True):
            self.oracle.assert_matches(self.engine.plan, parts, output)
        return outputs

    def alone(self) -> None:
        self.compare([_text(3), self.sample(0), _text(2)], prompt_logprobs_from=0)

    def batched(self) -> None:
        """Inputs of several sizes, beside text. The first chunk's budget runs out inside an input."""
        lead = _text(self.engine.plan.chunk_size - 5)
        first = [lead, self.sample(1, 1), self.sample(2, 2), _text(2)]
        self.compare(first, [_text(9)], [self.sample(3), _text(1)], prompt_logprobs_from=0)

    def after_a_prefix_hit(self) -> None:
        """The same input hits the cache, and another of the same size is not taken for it."""
        state = self.engine.plan.kv.state
        lead, tail = _text(6), _text(9 + (state.alignment if state else 0))
        self.compare([lead, self.sample(4), tail])
        same, _ = self.compare([lead, self.sample(4), tail, _text(4)], [lead, self.sample(5), tail])
        assert same.cached_tokens > len(lead) + 2, "the prompt's prefix was not found in the cache"

    def on_two_ranks(self) -> None:
        oracle, parts = self.oracle, [_text(3), self.sample(6, 1), _text(2)]
        plan = plan_for(self._folder, tp_size=2, **self._flags)
        oracle.assert_matches(plan, parts, *generate(plan, [oracle.prompt(plan, parts)], greedy(3)))

    def largest(self) -> None:
        """Serve the input on which a GPU's warm-up measures memory."""
        plan = plan_for(self._folder, **self._flags)
        media = next(
            each for each in Encoders(plan, context("float32")).largest_inputs() if each.kind == self._tower.kind
        )
        assert 0 < media.stop <= self._tower.tokens, f"it has {media.stop} tokens, of at most {self._tower.tokens}"
        if media.stop >= plan.context_length:
            raise NotRun("it fills the tiny model's context")
        (output,) = generate(plan, [Prompt([self._tower.token] * media.stop, (media,))], greedy(1))
        assert output.token_ids, "it gave no output"


_CHECKS: Mapping[str, Callable[[_TinyTower], None]] = {
    "alone": _TinyTower.alone,
    "batched and chunked": _TinyTower.batched,
    "after a prefix hit": _TinyTower.after_a_prefix_hit,
    "on two CPU ranks": _TinyTower.on_two_ranks,
    "of the largest size": _TinyTower.largest,
}


def _text(length: int) -> str:
    """Return a text of this many tokens, whose ids are below those that tiny configs give to placeholders."""
    return spelled([token % 128 for token in random_prompt(length)])
