"""Gemma 4's assistant drafts, against transformers' assistant on the same target."""

import pytest
import torch
import transformers
from msgspec.structs import replace

from core import Engine
from core.engine.speculation.speculative_step import SpeculativeStep
from core.errors import RefusedError
from core.testing.drafts import AsIfCapturing
from core.testing.models import FAMILIES, assert_matches, generate, greedy, plan_for, random_prompt
from core.testing.models.families import COMMON, VOCAB
from core_spec_eagle.worker import EagleWorker
from tests.support.stacks import as_on_a_gpu

STEPS = 3
FLAGS = {"dtype": "float32", "speculative_algorithm": "NEXTN", "speculative_num_steps": STEPS, "page_size": 4}
FLAGS |= {"chunked_prefill_size": 16, "max_total_tokens": 256, "max_running_requests": 4}


@torch.no_grad()
def write_assistant(folder, target, clustered, **changes):
    text = COMMON | FAMILIES[target]["text_config"] | {"hidden_size": 32, "num_attention_heads": 2}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "enable_moe_block": False, "use_double_wide_mlp": False}
    text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "use_bidirectional_attention": None}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} | changes
    clusters = {"use_ordered_embeddings": clustered, "num_centroids": 20, "centroid_intermediate_top_k": 3}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64, **clusters)
    torch.manual_seed(1)
    model = transformers.Gemma4AssistantForCausalLM(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(float("norm" in name or "scalar" in name), 0.2)
        else:
            tensor.copy_(torch.randperm(VOCAB))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def chain(target, assistant, tokens):
    """Return what transformers' assistant drafts after these tokens, of which the target has run all but the last."""
    result = target(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    kv, hidden = dict(result.shared_kv_states), result.hidden_states[-1][:, -1:]
    kept = target.config.text_config.sliding_window - 1  # As many as its cache keeps.
    kv["sliding_attention"] = tuple(each[:, :, -kept:] for each in kv["sliding_attention"])
    drafted, position = tokens[-1:], torch.tensor([[len(tokens) - 1]])
    for _ in range(STEPS):
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([drafted[-1:]])), hidden], dim=-1)
        step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=kv)
        drafted, hidden = [*drafted, step.logits.argmax().item()], step.last_hidden_state
    return drafted[1:]


@pytest.mark.parametrize(("name", "clustered"), [("gemma4-small", True), ("gemma4-moe", False)])
def test_it_drafts_what_transformers_does_and_leaves_the_output_alone(tiny, tmp_path, monkeypatch, name, clustered):
    (folder, target), assistant = tiny(name), write_assistant(tmp_path, name, clustered)
    proposals, propose = {}, EagleWorker.propose

    def recording(self, requests):
        drafts = propose(self, requests)
        proposals.update(zip(requests.lengths.tolist(), drafts.tokens.tolist(), strict=True))
        return drafts

    monkeypatch.setattr(EagleWorker, "propose", recording)
    plan, prompts = (
        plan_for(folder, speculative_draft_model_path=str(tmp_path), tp_size=2 - clustered, **FLAGS),
        [3, 37],
    )
    assert plan.kv.bytes_per_token == plan_for(folder, dtype="float32", tp_size=2 - clustered).kv.bytes_per_token
    prompts = list(map(random_prompt, prompts))
    for prompt, output in zip(prompts, generate(plan, prompts, greedy(9)), strict=True):
        assert_matches(target, prompt, output)
        tokens = prompt + output.token_ids
        lengths = [length for length in range(len(prompt), len(tokens) - 1) if length in proposals]
        assert len(lengths) > 2
        assert [proposals[n] for n in lengths] == [chain(target, assistant, tokens[: n + 1]) for n in lengths]


@pytest.mark.slow
def test_a_step_on_the_triton_kernels_could_be_captured(tiny, tmp_path, monkeypatch, quick_probes):
    (folder, target), run = tiny("gemma4-moe"), SpeculativeStep.__call__
    write_assistant(tmp_path, "gemma4-moe", clustered=True)
    plan = as_on_a_gpu(plan_for(folder, speculative_draft_model_path=str(tmp_path), **FLAGS))
    experts = "core.backends.triton.gemm.layers:make_moe"
    bindings = tuple(replace(each, factory=experts) if each.kind == "moe" else each for each in plan.bindings)
    plan = replace(plan, bindings=bindings, speculation=replace(plan.speculation, host_planned=False))

    def captured(self, rows, width):
        with AsIfCapturing():
            return run(self, rows, width)

    monkeypatch.setattr(SpeculativeStep, "__call__", captured)
    assert_matches(target, random_prompt(5), *generate(plan, [random_prompt(5)], greedy(2)))


@pytest.mark.parametrize(
    ("target", "changes", "flags", "cause"),
    [
        ("gemma4-small", {}, {"speculative_eagle_topk": 2}, r"only\s+chains"),
        ("gemma4-small", {"head_dim": 24}, {}, r"no\s+such\s+cache"),
        ("gemma3", {}, {}, r"family\s+gemma4"),
    ],
)
def test_what_it_cannot_draft_for_is_refused(tiny, tmp_path, target, changes, flags, cause):
    write_assistant(tmp_path, "gemma4-small", False, **changes)
    with pytest.raises(RefusedError, match=cause):
        Engine(tiny(target)[0], speculative_draft_model_path=str(tmp_path), **FLAGS, **flags)
