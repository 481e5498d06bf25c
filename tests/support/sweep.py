"""Serves a tiny random model of every causal LM in transformers through the fallback, and compares the two.

`python -m tests.support.sweep` records the results from which the support page is generated. Given model types, it
only prints theirs.
"""

import gc
import json
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from core.engine.worker.startup.probe import Prober
from core.models.fallback.tracing.skeleton import contained
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.models import greedy, random_prompt
from core.testing.models.oracle import assert_matches
from core.testing.models.ranks import generate
from tests.support.rehearsal import unprobed_kernel
from tests.support.tiny_configs import tiny_config

RESULTS = Path(__file__).parents[2] / "docs" / "verified" / "transformers.json"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FLAGS = {"device": "cpu", "model_impl": "transformers", "max_total_tokens": 512, "context_length": 128}
FLAGS |= {"chunked_prefill_size": 24, "page_size": 4}
REGISTRY = discover()
LARGEST_BYTES = 2**26
SHARED = random_prompt(21, seed=1)
PROMPTS = [random_prompt(3), SHARED + random_prompt(20), random_prompt(9), SHARED + random_prompt(7)]
"""With `FLAGS`, these are packed into steps, chunked, longer than any window, and the last hits the prefix cache."""


def write_model(folder, model_type, **changes):
    """Write a tiny checkpoint in which every tensor is random, and return transformers' model."""
    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    with contained():
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        ).eval()
        for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
            if tensor.is_floating_point():
                tensor.data.normal_(0, 0.1) if tensor.dim() > 1 else tensor.data.add_(0.1 * torch.randn_like(tensor))
        model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder)
    return model


def plan(folder, **flags):
    return run_planner(make_settings({"model_path": str(folder)} | FLAGS | flags, {}), REGISTRY, to_serve=True)


def serve(planned, prompts, params):
    with patch.object(Prober, "probed_kernel", unprobed_kernel):  # Probing would take most of the time.
        return generate(planned, prompts, params)


@torch.no_grad()
def assert_is_close_in_bfloat16(planned, model):
    """Check that prompts' logprobs stray from float32's about as far as transformers' own do. Converts `model`."""
    # Many short prompts, since a token that rounding tips to another expert disturbs the rest of its prompt.
    ids = torch.tensor(prompts := [random_prompt(16, seed) for seed in range(12)])

    def logprobs():
        logits = model(input_ids=ids, use_cache=False).logits[:, :-1].float()
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    outputs = serve(planned, prompts, greedy(1, prompt_logprobs_from=0))
    exact, ours = logprobs(), torch.tensor([[each.value for each in output.prompt_logprobs[1:]] for output in outputs])
    model.bfloat16()
    gap, their_gap = ((each - exact).abs().median() for each in (ours, logprobs()))
    assert gap < max(2 * their_gap, 0.01), (gap, their_gap)


def assert_serves(planned, model):
    outputs = serve(planned, PROMPTS, greedy(3))
    assert outputs[-1].cached_tokens > 0
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_matches(lambda ids: model(input_ids=ids, use_cache=False), prompt, output)


def check(model_type, folder):
    """Return a model's architecture, and why it is refused, or None if it matches. Raises if it is wrong."""
    architecture, config = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type], tiny_config(model_type)
    config.architectures = [architecture]
    config.save_pretrained(folder)
    planning = plan(folder, load_format="dummy")
    if planning.plan:
        assert planning.plan.weights.size < LARGEST_BYTES, "the config is not tiny"
        model = write_model(folder, model_type)
        planning = plan(folder)
    if not planning.plan:
        lead = f"the transformers fallback cannot serve {architecture}: "
        return architecture, planning.problems[0].message.removeprefix(lead)
    assert all(site.window < len(PROMPTS[1]) for site in planning.plan.model.attentions), "a window is never reached"
    assert_serves(planning.plan, model)
    assert_serves(plan(folder, tp_size=2).plan, model)
    assert_is_close_in_bfloat16(plan(folder, dtype="bfloat16").plan, model)
    return architecture, None


def main(model_types):
    results = {}
    for model_type in model_types or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                architecture, refusal = check(model_type, Path(folder))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(model_type, "FAILED", repr(error)[:300], place.filename, place.lineno, flush=True)
                continue
        print(model_type, refusal or "matches", flush=True)
        results[model_type] = {"architecture": architecture, "refusal": refusal}
    if not model_types and len(results) == len(MODEL_TYPES):
        RESULTS.write_text(json.dumps({"transformers": transformers.__version__, "models": results}, indent=1) + "\n")


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(50_000)
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
