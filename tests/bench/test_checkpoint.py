import json
import runpy
import sys
from pathlib import Path

import transformers

from core import Engine
from core.testing.models import assert_matches, greedy, random_prompt

SCRIPT = Path(__file__).parents[2] / "benchmarks/checkpoint.py"


def write(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["checkpoint.py", *map(str, arguments)])
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_a_reduced_checkpoint_is_one_that_transformers_loads(tiny, tmp_path, monkeypatch):
    folder, published = tiny("qwen3-moe")
    write(monkeypatch, folder, out := tmp_path / "cut", "--layers", 1, "--one-rank-in", 2)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    assert (len(model.model.layers), 2 * model.config.num_attention_heads) == (1, published.config.num_attention_heads)
    engine = Engine(out, device="cpu", max_total_tokens=256)
    assert_matches(model, random_prompt(9), *engine.generate([random_prompt(9)], greedy()))


def test_an_fp8_deepseek_gets_an_mtp_layer_that_drafts_well(pair, tmp_path, monkeypatch):
    config = json.loads((pair("mtp").folder / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    widths = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "q_lora_rank", "vocab_size"], 256)
    (tmp_path / "config.json").write_text(json.dumps(config | widths | {"quantization_config": fp8}))
    write(monkeypatch, tmp_path, out := tmp_path / "fp8")
    engine = Engine(out, device="cpu", skip_tokenizer_init=True, max_total_tokens=256, speculative_algorithm="EAGLE")
    (output,) = engine.generate([random_prompt(9)], greedy(max_tokens=24))
    assert {each.weight_format for each in engine.plan.bindings if each.kind == "moe"} == {"fp8_block"}
    assert output.accepted_draft_tokens > output.decode_steps
