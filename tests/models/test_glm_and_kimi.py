"""What GLM's and Kimi-K2.5's checkpoints have beyond the DeepSeek models that they are built on."""

import pytest
import torch
import transformers

from core import Engine
from core.errors import RefusedError
from core.testing import drafts
from core.testing.models import (
    assert_matches,
    edit_config,
    generate,
    greedy,
    plan_for,
    random_prompt,
    read_tensors,
    write_checkpoint,
    write_tensors,
)


def check(folder, oracle, **flags):
    prompt = random_prompt(30)
    (output,) = generate(plan_for(folder, **flags), [prompt], greedy(3, prompt_logprobs_from=0))
    assert_matches(oracle, prompt, output)


def test_glm_5_has_an_indexer_in_every_layer_and_may_be_told_to_share_them(tmp_path):
    oracle = write_checkpoint(tmp_path, "glm-5.2", num_hidden_layers=3, index_topk_freq=1)
    check(tmp_path, oracle)
    edit_config(tmp_path, index_topk_pattern="FSS")
    check(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"))
    with pytest.raises(AssertionError):
        check(tmp_path, oracle)


def test_glms_list_of_layers_decides_which_have_experts(tmp_path):
    check(tmp_path, write_checkpoint(tmp_path, "glm-4.7-flash", mlp_layer_types=["sparse", "dense", "sparse"]))


def test_glm_flash_drafts_with_its_mtp_layer(tmp_path):
    pair, prompts = drafts.mtp(tmp_path, "glm-4.7-flash"), [drafts.prompt(4, seed) for seed in range(8)]
    outputs = pair.engine(speculative_num_steps=1).generate(prompts, greedy(8))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(pair.target, prompt, output)
        text, length, accepted = prompt + output.token_ids, len(prompt) + 1, 0
        while length < len(text) - 1:
            is_right = int(pair.draft.next_logits(text[:length]).argmax()) == text[length]
            length, accepted = length + 1 + is_right, accepted + is_right
        assert output.accepted_draft_tokens == accepted
    assert any(output.accepted_draft_tokens for output in outputs)


def test_kimi_loads_under_its_published_names(tmp_path):
    oracle = write_checkpoint(tmp_path, "kimi-k2.5")
    saved = read_tensors(tmp_path)
    published = {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in saved.items()}
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in published.keys() - saved.keys()
    write_tensors(tmp_path, published)
    check(tmp_path, oracle, tp_size=2)
    write_tensors(tmp_path, published | {"language_model.model.layers.1.self_attn.sinks": torch.zeros(4)})
    with pytest.raises(RefusedError, match=r"self_attn\.sinks"):
        Engine(tmp_path)


def test_kimis_skip_list_names_modules_with_their_prefix(tmp_path):
    write_checkpoint(tmp_path, "kimi-k2.5")
    for path in tmp_path.glob("model*.safetensors*"):  # The headers would overrule the config.
        path.unlink()
    skipped = ["language_model.lm_head", "language_model.model.layers.*.self_attn*"]
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": skipped})
    bindings = plan_for(tmp_path, load_format="dummy").bindings
    formats = {site: each.weight_format for each in bindings for site in each.sites}
    assert formats["model.layers.1.self_attn.output"] == "unquantized"
    assert formats["model.layers.1.mlp.experts"] == "nvfp4"
