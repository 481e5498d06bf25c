"""A plugin that `takes` a quantized input: what an engine feeds it, and what the probe and `core verify` catch."""

import pytest

from core import Engine
from core.errors import ProbeError
from core.testing.models import greedy, logprob_gaps, random_prompt

RUN = "return linear(x, matrix, bias)"
METHODS = f"""builtins.LINEAR_INPUTS.append(("plain", len(x), x.shape[1]))
        {RUN}

    def takes_quantized(self, tokens):
        return tokens > 2

    def run_quantized(self, weights, x):
        builtins.LINEAR_INPUTS.append(("quantized", len(x), x.values.shape[1]))
        scales = SCALES.repeat_interleave(128, dim=1)[:, : self.need.columns]
        return linear((x.values.float() * scales)[: len(x)].to(self.context.dtype), *weights)"""
INPUTS = []


@pytest.fixture
def plugin(scaffold, monkeypatch):
    def make(takes="fp8_column_major", scales="x.scales"):
        offer = 'graph="device_lengths",', f'activation_quant="fp8", takes="{takes}", graph="device_lengths",'
        imports = "from torch import Tensor", "import builtins\nfrom torch import Tensor"
        unquantized = "weight_format=ANY", 'weight_format="unquantized"'
        return scaffold("quant", *offer, *imports, *unquantized, RUN, METHODS.replace("SCALES", scales))

    monkeypatch.setattr("builtins.LINEAR_INPUTS", INPUTS, raising=False)
    return make


def engine_on(backend, folder):
    limits = {"max_total_tokens": 64, "chunked_prefill_size": 16, "max_running_requests": 2}
    return Engine(folder, device="cpu", skip_tokenizer_init=True, gemm_backend=backend, **limits)


def test_norms_and_activations_quantize_for_the_steps_that_the_kernel_takes(plugin, tiny):
    folder, model = tiny("qwen3")
    engine, prompts = engine_on(plugin(), folder), [random_prompt(9)]
    INPUTS.clear()
    gaps = logprob_gaps(model, prompts, engine.generate(prompts, greedy(4)))
    assert 0 < sum(gaps) / len(gaps) < 0.1
    qkv_output_gate_up_down = ["quantized", "plain", "quantized", "quantized"]
    but_for_the_last_mlp = (qkv_output_gate_up_down * len(model.model.layers))[:-2]  # It gets only the sampled token.
    assert [form for form, tokens, _ in INPUTS if tokens == 9] == but_for_the_last_mlp
    assert {form for form, tokens, _ in INPUTS if tokens == 1} == {"plain"}


def test_a_kernel_that_misreads_the_scales_fails_the_probe_and_verify(plugin, tiny, core):
    name = plugin(scales="x.scales.roll(1, 0)")
    with pytest.raises(ProbeError, match="with its input in fp8_column_major"):
        engine_on(name, tiny("qwen3")[0])
    status, output, _ = core("verify", name)
    assert status == 1 and "with its input in fp8_column_major" in " ".join(output.split())


def test_an_unknown_format_keeps_the_plugin_from_loading(plugin, core):
    plugin(takes="fp8")
    assert "takes the unknown input format 'fp8'" in " ".join(core("plugins")[1].split())
