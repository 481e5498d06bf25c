"""Time every backend that fits the sites of Qwen3-8B and Qwen3-30B-A3B in FP8, and write the table that core ships.

This is the second half of `core tune`, without the search for tiles, for both models at once. It needs no network.
Words after the file's name are flags of `core tune`.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

QWEN3 = {
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_hidden_layers": 2,  # Every layer has the same shapes.
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
DENSE = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "intermediate_size": 12288}
MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "intermediate_size": 6144}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = [
    QWEN3 | DENSE | {"hidden_size": 4096, "num_key_value_heads": 8},
    QWEN3 | MOE | {"hidden_size": 2048, "num_key_value_heads": 4},
]
TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "vocab_size": 256}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MOST_JOBS, MEMORY_OF_A_JOB = 16, 5 * 2**30


def plan(config: dict[str, object], flags: list[str], registry: object) -> object:
    """Plan a model from its config alone, or exit with the planner's report."""
    from core.cli.arguments import read_invocation
    from core.planning.explain.planner import Planner
    from core.planning.explain.report import to_text

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = read_invocation([folder, *flags], os.environ, registry, to_serve=False).settings
        result = Planner(settings, registry, to_serve=False, extras=None, counts_gpus=False).plan(settings)
    if result.plan is None:
        raise SystemExit(to_text(result, 120, explain=False))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("table", type=Path, help="the file to write; core ships core/planning/inputs/timings-sm90.json")
    parser.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes")
    options, flags = parser.parse_known_args()
    started = time.monotonic()

    from core.cli.tune import time_backends
    from core.planning.inputs.machine.host import usable_cores
    from core.planning.inputs.plugins.registry import discover
    from core.planning.inputs.tuning import SCHEMA, Table
    from core.tuning.backends import trials_by_shape

    registry, shapes = discover(), []
    for config in MODELS:
        result = plan(config | TINY if options.tiny else config, flags, registry)
        for trials in trials_by_shape(result.plan, result.selections):
            # The reference dequantizes at every call. Without it the LM head has no rival, and is left out.
            rivals = [each for each in trials if each.binding.backend != "torch" or not result.plan.on_gpu]
            shapes += [rivals] if len(rivals) > 1 else []
    # The experts take the longest to compile, so they start first.
    shapes.sort(key=lambda trials: trials[0].binding.kind != "moe")

    device = result.device
    jobs = max(1, min(usable_cores(), MOST_JOBS, device.memory // MEMORY_OF_A_JOB))
    names = sorted({each.binding.id for trials in shapes for each in trials})
    print(f"{len(shapes)} shapes on {device} in {jobs} processes: {', '.join(names)}", flush=True)
    table = time_backends(shapes, Table(SCHEMA, device.architecture, device.name, ()), options.table.resolve(), jobs)
    print(f"\n{options.table} holds {len(table.timings)} timings, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
