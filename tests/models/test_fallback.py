"""The transformers fallback, against transformers itself on tiny random models."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from core import Engine
from core.errors import RefusedError
from core.layers.model import LanguageModel
from core.planning.explain.report import to_text
from core.testing.models import greedy, logprob_gaps, random_prompt, write_checkpoint, write_quantized
from core.testing.models.checkpoints import edit_config, read_tensors, write_tensors
from tests.support import sweep
from tests.support.tiny_configs import tiny_config

FORCED = {"model_impl": "transformers", "skip_tokenizer_init": True, "max_total_tokens": 512}


def refusal(folder, model_type, **changes):
    config = tiny_config(model_type, **changes)
    config.architectures = [sweep.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    config.save_pretrained(folder)
    (problem,) = sweep.plan(folder, load_format="dummy").problems
    return problem.message


@pytest.mark.parametrize(
    ("model_type", "sharded"),
    [
        ("qwen3_moe", {"column": 2, "row": 2}),  # Core's QK norm, RoPE and routing.
        ("gpt2", {"column": 4, "row": 4}),  # Conv1D, a fused QKV, learned positions and a tied head.
        ("olmo2", {None: 6, "column": 2, "row": 4}),  # Its QK norm spans all heads, so Q, K and V stay whole.
        ("cohere2", {"column": 6, "row": 6}),  # Interleaved RoPE, and windows.
        ("ernie4_5_moe", {"column": 4, "row": 4}),  # A router that no kernel has, and shared experts.
    ],
)
def test_two_ranks_match_transformers(model_type, sharded, tmp_path):
    model = sweep.write_model(tmp_path, model_type)
    plan = sweep.plan(tmp_path, tp_size=2).plan
    assert Counter(site.matrix.parallel for site in plan.model.linears if site.layer is not None) == sharded
    sweep.assert_serves(plan, model)
    assert "fallback runs a model as a single layer" in sweep.plan(tmp_path, pp_size=2).problems[0].message


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("qwen3", {"tp_size": 4}),  # More ranks than KV heads.
        ("ernie4_5_moe", {"tp_size": 2, "ep_size": 2, "attn_dp_size": 2}),
        ("bart", {"speculative_algorithm": "NGRAM"}),  # It takes no position_ids.
    ],
)
def test_other_layouts_and_ngram_drafts_match_transformers(model_type, flags, tmp_path):
    model = sweep.write_model(tmp_path, model_type)
    sweep.assert_serves(sweep.plan(tmp_path, **flags).plan, model)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("lfm2", {}, "model.layers.0.conv"),
        ("bloom", {}, "transformer.h.0.self_attention"),
        ("roberta", {}, "roberta.embeddings mixes tokens outside the attention hook (cumsum"),
        ("bert", {"is_decoder": False}, "causal"),
        ("gemma2", {}, "model.layers.0.self_attn has a soft cap on its scores"),
        ("gpt_oss", {}, "model.layers.0.self_attn has attention sinks"),
        ("glm_moe_dsa", {}, "model.layers.0.self_attn gives attention the tensor indices"),
        ("jetmoe", {}, "reads a tensor's values on the host"),
        (
            "phi3",
            {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
            "model.rotary_emb.inv_freq",
        ),
        ("mixtral", {"hidden_act": "gelu"}, "model.layers.0.mlp.experts are not plain SwiGLU"),
    ],
)
def test_what_core_would_compute_wrongly_is_refused_by_name(model_type, changes, cause, tmp_path):
    assert cause in refusal(tmp_path, model_type, **changes)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x.roll(1, dims=1),
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x / x.shape[1],
        lambda x: x * 2 if x.shape[1] > 100 else x,
    ],
    ids=["shift", "running sum", "pooling", "length", "branch"],
)
def test_a_planted_dependence_on_other_tokens_is_refused(mix, tmp_path, monkeypatch, request):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x, real=mlp.forward: mix(real(self, x)))
    assert "cannot serve LlamaForCausalLM: model." in refusal(tmp_path, "llama", planted=request.node.name)


@pytest.mark.parametrize(
    ("changes", "rope"),
    [
        ({"clip_qkv": 0.5}, "none"),  # Fusing would lose the clamp.
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}, "full"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "full"),  # It begins beyond the context.
    ],
    ids=["clamp", "yarn", "dynamic"],
)
def test_rope_is_fused_only_where_that_changes_nothing(changes, rope, tmp_path):
    model, plan = sweep.write_model(tmp_path, "olmo", **changes), sweep.plan(tmp_path).plan
    assert {site.rope for site in plan.model.attentions} == {rope}
    sweep.assert_serves(plan, model)


def test_gpt2_loads_as_published_without_a_prefix_and_with_its_masks(tmp_path):
    model = sweep.write_model(tmp_path, "gpt2")
    tensors = {name.removeprefix("transformer."): each for name, each in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.ones(())})
    planning = sweep.plan(tmp_path, model_impl="auto")
    assert "GPT2LMHeadModel in float32, through the transformers fallback" in to_text(planning)
    assert planning.record["model_impl"] == "transformers" and "skipped" not in to_text(planning)
    sweep.assert_serves(planning.plan, model)
    assert "not supported with --model-impl sglang" in to_text(sweep.plan(tmp_path, model_impl="sglang"))


def test_stacked_experts_load_and_an_unknown_tensor_in_a_layer_is_refused(tmp_path):
    model = sweep.write_model(tmp_path, "olmoe")
    write_tensors(tmp_path, stacked := model.state_dict())
    sweep.assert_serves(sweep.plan(tmp_path, tp_size=2).plan, model)
    write_tensors(tmp_path, stacked | {"model.layers.0.self_attn.sinks": torch.ones(4)})
    assert "model.layers.0.self_attn.sinks" in to_text(sweep.plan(tmp_path))


def test_the_text_model_of_a_multimodal_checkpoint_is_served(tmp_path):
    model = sweep.write_model(tmp_path, "gemma3")
    assert type(model).__name__ == "Gemma3ForConditionalGeneration"
    sweep.assert_serves(sweep.plan(tmp_path).plan, model)


@pytest.mark.parametrize("case", ["qwen3-moe-nvfp4-in-config", "kimi-fp8-partial-blocks"])
def test_quantized_weights_match_their_dequantized_model(case, tmp_path):
    model = write_quantized(tmp_path, case)
    sweep.assert_serves(sweep.plan(tmp_path).plan, model)


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    model = sweep.write_model(tmp_path, "llama")
    (tmp_path / "own.py").write_text("raise SystemExit('the checkpoint ran')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    sweep.assert_serves(sweep.plan(tmp_path, trust_remote_code=True).plan, model)
    edit_config(tmp_path, architectures=["OwnForCausalLM"])
    assert "a checkpoint's own code is never run" in to_text(sweep.plan(tmp_path, trust_remote_code=True))


def test_a_draft_model_is_refused(pair):
    with pytest.raises(RefusedError, match="fallback serves can have no draft model"):
        pair("eagle").engine(model_impl="transformers")


@pytest.mark.slow
def test_planning_imports_no_torch_and_inspects_a_model_once(tmp_path):
    sweep.write_model(tmp_path, "gpt2", n_layer=3)
    script = f"""
import subprocess, sys
from core.cli.main import main
main(["plan", {str(tmp_path)!r}, "--gpu", "h200", "--skip-tokenizer-init", "--json"])
subprocess.run = None
main(["plan", {str(tmp_path)!r}, "--gpu", "h100", "--skip-tokenizer-init"])
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert '"model_impl": "transformers"' in printed and "through the transformers fallback" in printed


class Launches(TorchDispatchMode):
    """Counts what a GPU would launch a kernel for: each operator but the views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_view = args and isinstance(args[0], torch.Tensor) and not operator._schema.is_mutable
        if not (is_view and isinstance(result, torch.Tensor) and torch._C._is_alias_of(result, args[0])):
            self.counts[operator.overloadpacket.__name__] += 1
        return result


@pytest.mark.parametrize("family", ["qwen3", "llama3.1", "qwen3-moe"])
def test_a_llama_like_model_launches_no_more_kernels_than_its_native_family(family, tiny, monkeypatch):
    def counted(**flags):
        engine = Engine(tiny(family)[0], device="cpu", dtype="bfloat16", **flags)
        launches, real = Launches(), LanguageModel.__call__

        def call(*arguments):
            with launches:
                return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LanguageModel, "__call__", call)
            # Prompt logprobs make the native family, too, run its last layer for every token.
            engine.generate([random_prompt(9)], greedy(1, prompt_logprobs_from=0))
        assert launches.counts
        return launches.counts

    extra = counted(**FORCED) - counted(**FORCED | {"model_impl": "auto"})
    assert extra.total() <= 1, extra


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sweep.MODEL_TYPES)
def test_every_causal_lm_matches_or_is_refused_as_the_support_page_says(model_type, tmp_path):
    _, refused = sweep.check(model_type, tmp_path)
    recorded = json.loads(sweep.RESULTS.read_text())
    if recorded["transformers"] == transformers.__version__:
        assert refused == recorded["models"][model_type]["refusal"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "gpt2", "olmo2"])
def test_bfloat16_under_graphs_stays_close_to_transformers(name, tmp_path):
    if name.startswith("qwen3"):
        model = write_checkpoint(tmp_path, name, head_dim=128)
    else:
        model = sweep.write_model(tmp_path, name)
    engine = Engine(tmp_path, **FORCED | {"max_total_tokens": 4096}, attention_backend="triton", max_running_requests=8)
    assert engine.plan.model.fallback and engine.plan.graph_batch_sizes and engine.plan.graph_token_counts
    prompts = [random_prompt(5 + 13 * n) for n in range(11)]
    gaps = sorted(logprob_gaps(model, prompts, engine.generate(prompts, greedy(12))))
    assert gaps[len(gaps) // 2] < 0.03 and gaps[len(gaps) * 9 // 10] < 0.25  # Rounding can change a token's experts.
