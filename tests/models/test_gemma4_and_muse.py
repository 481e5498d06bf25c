"""Gemma 4 and Muse Glimmer: plans at the published sizes, other forms of their configs, and cuts at real widths."""

import json
import shutil

import pytest
import torch
import transformers

from core import Engine
from core.errors import RefusedError
from core.testing.models import assert_matches, edit_config, generate, greedy, plan_for, random_prompt
from core.testing.models.media import MediaOracle, picture, spelled, user_message
from tests.support.stacks import as_on_a_gpu

GEMMA = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "dtype": "bfloat16"}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72, "standardize": True}
TOWER |= {"num_attention_heads": 16, "num_key_value_heads": 16}
LARGE = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
LARGE |= {"use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0}
A4B = LARGE | {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30, "num_attention_heads": 16}
A4B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2}
A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
DENSE = LARGE | {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "num_attention_heads": 32}
DENSE |= {"num_key_value_heads": 16, "num_global_key_value_heads": 4}
E4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42, "num_key_value_heads": 2}
E4B |= {"num_kv_shared_layers": 18}
MUSE = {"architectures": ["MuseGlimmerForConditionalGeneration"], "model_type": "muse_glimmer", "dtype": "bfloat16"}
GLIMMER = {"hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52, "vocab_size": 202_048}
GLIMMER |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072}
GLIMMER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


def transformers_config(config):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))


@pytest.mark.parametrize(
    ("config", "gpu", "tp", "kv_kib"),
    [
        (GEMMA | {"text_config": A4B, "vision_config": TOWER}, "h200", 1, (20, 200)),
        (GEMMA | {"text_config": A4B, "vision_config": TOWER}, "a100", 4, (10, 50)),
        (GEMMA | {"text_config": DENSE, "vision_config": TOWER}, "b200", 1, (80, 800)),
        (GEMMA | {"text_config": E4B, "vision_config": {"use_clipped_linears": True}}, "rtx4090", 1, (16, 40)),
        (MUSE | {"text_config": GLIMMER}, "h100", 1, (13, 39)),
    ],
    ids=["26B-A4B", "26B-A4B on four", "31B", "E4B", "Glimmer"],
)
def test_the_published_sizes_plan_with_graphs(tmp_path, config, gpu, tp, kv_kib):
    (tmp_path / "config.json").write_text(json.dumps(config))
    has_tower = "vision_config" in config
    plan = plan_for(
        tmp_path,
        device="auto",
        gpu=gpu,
        tp_size=tp,
        max_total_tokens=None,
        load_format="dummy",
        enable_multimodal=has_tower,
    )
    assert plan.graph_batch_sizes and len(plan.towers) == has_tower
    assert (plan.kv.bytes_per_token / 1024, plan.kv.sliding.bytes_per_token / 1024) == kv_kib
    masked = {(each.phase, each.need.window) for each in plan.bindings if getattr(each.need, "bidirectional", False)}
    assert masked == ({("prefill", 1024)} if "use_bidirectional_attention" in config["text_config"] else set())
    if tp == 1:
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(transformers_config(config))
        counted = (each.numel() for name, each in model.named_parameters() if has_tower or "vision" not in name)
        # Where values start out as keys, the QKV matrix holds the key projection twice.
        twice = (each.k_proj.weight.numel() for each in model.modules() if getattr(each, "v_proj", True) is None)
        assert plan.weights.size == pytest.approx(2 * (sum(counted) + sum(twice)), rel=1e-4)


def test_a_config_that_transformers_saved_gives_the_same_model(tiny, tmp_path):
    folder, model = tiny("gemma4-moe")
    model.config.save_pretrained(shutil.copytree(folder, tmp_path / "saved"))
    assert_matches(model, random_prompt(21), *generate(plan_for(tmp_path / "saved"), [random_prompt(21)], greedy(3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-small", "muse-glimmer"])
def test_the_triton_kernels_give_the_same(tiny, name, quick_probes):
    folder, model = tiny(name)
    plan, prompt = as_on_a_gpu(plan_for(folder, dtype="float32")), random_prompt(11)
    assert_matches(model, prompt, *generate(plan, [prompt], greedy(2)))


def test_a_placeholder_without_an_image_is_embedded_as_padding(tiny):
    (folder, model), prompt = tiny("gemma4-small"), [*random_prompt(5), 258, 7]
    assert_matches(model, prompt, *generate(plan_for(folder), [prompt], greedy(3)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma4-moe", {"use_bidirectional_attention": "all"}),
        ("gemma4-moe", {"top_k_experts": 9}),
        ("gemma4-moe", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("muse-glimmer", {"layer_rope_theta": [900.0, 50.0, 0]}),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(tiny, tmp_path, name, changes):
    folder = shutil.copytree(tiny(name)[0], tmp_path / name)
    edit_config(folder, text_config=json.loads((folder / "config.json").read_text())["text_config"] | changes)
    with pytest.raises(RefusedError, match=f"text_config.{next(iter(changes))}"):
        Engine(folder)


CUT = {"num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": 4096}
GEMMA_CUT = GEMMA | {"boi_token_id": 4093, "image_token_id": 4094, "eoi_token_id": 4095}
GEMMA_CUT |= {"text_config": A4B | CUT | {"num_experts": 32}, "vision_config": TOWER | {"num_hidden_layers": 2}}
MUSE_CUT = MUSE | {"text_config": GLIMMER | CUT | {"bos_token_id": 1, "eos_token_id": 2}, "projector_hidden_size": 8}
MUSE_CUT |= {"vision_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}}


def narrowed(config):
    text = {"hidden_size": 128, "intermediate_size": 64, "sliding_window": 48, "num_attention_heads": 8, "head_dim": 32}
    text |= {"global_head_dim": 64, "moe_intermediate_size": 32} if "image_token_id" in config else {}
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return config | {"text_config": config["text_config"] | text, "vision_config": config["vision_config"] | tower}


@torch.no_grad()
def random_model(config, device):
    torch.manual_seed(0)
    with torch.device(device):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.bfloat16}
        model = transformers.AutoModelForImageTextToText.from_config(transformers_config(config), **plain)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # Gemma 4's scores have no other scale.
            tensor.normal_(1, 0.1).mul_(len(tensor) ** -0.25)
        else:
            is_offset = config["model_type"] == "muse_glimmer" and "layernorm" in name
            tensor.normal_(float(not is_offset), 0.1)
    return model.eval()


@pytest.mark.parametrize(
    ("config", "device"),
    [
        pytest.param(GEMMA_CUT, "cuda", marks=pytest.mark.gpu, id="gemma4"),
        pytest.param(MUSE_CUT, "cuda", marks=pytest.mark.gpu, id="muse"),
        pytest.param(narrowed(GEMMA_CUT), "cpu", marks=pytest.mark.slow, id="gemma4 rehearsal"),
        pytest.param(narrowed(MUSE_CUT), "cpu", marks=pytest.mark.slow, id="muse rehearsal"),
    ],
)
@torch.no_grad()
def test_a_cut_in_bfloat16_strays_from_float32_no_further_than_transformers(config, device, tmp_path):
    """The prompt is longer than the window and than a chunk. Gemma's has an image."""
    model, has_image, count = random_model(config, device), "image_token_id" in config, 48
    model.save_pretrained(tmp_path)
    settings = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280 if device == "cuda" else 70}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    oracle = MediaOracle(tmp_path, model, plan_for(tmp_path).model.towers)
    flags = {"attention_backend": "triton", "cuda_graph_max_bs": 2} if device == "cuda" else {}
    flags |= {"chunked_prefill_size": 512, "max_total_tokens": 8192, "max_running_requests": 2}
    engine = Engine(tmp_path, device=device, dtype="bfloat16", enable_multimodal=has_image, **flags)
    assert bool(engine.plan.graph_batch_sizes) == (device == "cuda")

    text = spelled(torch.randint(4000, (model.config.text_config.sliding_window + 100,)).tolist())
    parts = [text, *[picture(0, (640, 480))] * has_image, text[:5]]
    unwanted = dict.fromkeys(range(4093, 4096), -100.0) if has_image else {}
    params = greedy(count, temperature=1, seed=0, logit_bias=unwanted)  # A greedy reply would repeat one token.
    (output,) = engine.generate([[user_message(*parts)]], params)
    ours = torch.tensor([entry.value for entry in output.logprobs])
    tokens = torch.tensor([[*oracle.prompt(engine.plan, parts).tokens, *output.token_ids]], device=device)
    image = {key: each.to(device) for key, each in oracle.processed(parts).items() if "soft_tokens" not in key}

    def scored(ids, **inputs):
        inputs |= {"mm_token_type_ids": (ids[:, :-1] == 4094).int()} if inputs else {}
        logprobs = model(ids[:, :-1], use_cache=False, **inputs).logits[0, -count:].float().log_softmax(-1)
        return logprobs.gather(1, ids[0, -count:, None])[:, 0].cpu()

    theirs = scored(tokens, **image)
    model.float()
    exact, forgetful = scored(tokens, **image), scored(tokens[:, -count - 4 :])
    error, own_error, if_lost = ((each - exact).abs().mean().item() for each in (ours, theirs, forgetful))
    print(f"mean logprob error: {error:.4f}, transformers in BF16 {own_error:.4f}, without the prompt {if_lost:.4f}")
    assert error < 2 * own_error < if_lost / 2
