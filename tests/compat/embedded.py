"""What a program can read from an `Engine`: its plan, and its outputs."""

import json

from core import Engine, SamplingParams
from tests.compat.outlines import of_objects
from tests.compat.support import write_model


def describe_engines(folder, released=None):
    """Between them, these engines fill every optional part of a plan but the loaded towers, which need timm."""
    choice = {"backend": "quant:torch", "shape": "any", "tokens": 1, "knobs": {"rows": 1}}
    table = {"schema": 1, "architecture": "cpu", "device": "CPU", "choices": [choice]}
    (path := folder / "table.json").write_text(json.dumps(table))
    flags = {
        "tiny-deepseek": {"speculative_algorithm": "NEXTN", "tuning_table": str(path), "random_seed": 1},
        "tiny-gemma3n": {"quantization": "fp8"},
    }
    shared = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True, "max_total_tokens": 512}
    engines = [Engine(write_model(folder, name), **shared, **own) for name, own in flags.items()]
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=2, prompt_logprobs_from=0)
    found = {"engine.plan": [each.plan for each in engines], "output": engines[1].generate([[1, 2, 3]], params)}
    return {name: of_objects(values, (released or {}).get(name)) for name, values in found.items()}
