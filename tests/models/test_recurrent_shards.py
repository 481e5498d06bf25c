"""A recurrent layer and its projections, loaded on each rank and summed, against transformers' whole module."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import NemotronHConfig, Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from core.api import FP8_BLOCK, UNQUANTIZED, RecurrentBatch, RecurrentInputs, RecurrentState
from core.api.models import Config, Frame, RecurrentSite, Sites
from core.backends.torch.recurrent import TorchRecurrent
from core.checkpoint.assembly import Shard
from core.checkpoint.loader import open_weights
from core.checkpoint.updates.store import WeightStore
from core.layers.batch import Batch, Span
from core.layers.builder import Builder
from core.plan import FormatPlan, Layout, Source, WeightsPlan
from core.planning.solve.backends.site_groups import group_sites
from core.planning.solve.ranks.sharding import shard, sharding_errors
from core.testing.kernels import ON_GPU, context, installed_format

pytestmark = pytest.mark.skipif(ON_GPU, reason="its tensors are on the CPU")

HIDDEN, TOKENS, KEYS, VALUES, HEADS = 24, 11, 4 * 8, 8 * 6, 8
DELTA = {"hidden_size": HIDDEN, "linear_num_key_heads": 4, "linear_num_value_heads": HEADS}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
MAMBA = {"hidden_size": HIDDEN, "n_groups": 4, "mamba_num_heads": HEADS, "ssm_state_size": 8, "mamba_head_dim": 6}
# Each entry makes the module, and has the sections of its input projections.
MODULES = {
    "qwen3.5": (
        lambda: Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**DELTA), 0),
        {"in_proj_qkv": (KEYS, KEYS, VALUES), "in_proj_z": (VALUES,), "in_proj_b": (HEADS,), "in_proj_a": (HEADS,)},
    ),
    "qwen3-next": (
        lambda: Qwen3NextGatedDeltaNet(Qwen3NextConfig(**DELTA), 0),
        {"in_proj_qkvz": (KEYS, KEYS, VALUES, VALUES), "in_proj_ba": (HEADS, HEADS)},
    ),
    "nemotron": (
        lambda: NemotronHMamba2Mixer(NemotronHConfig(layer_norm_epsilon=1e-6, **MAMBA), 0),
        {"in_proj": (VALUES, VALUES, KEYS, KEYS, HEADS)},
    ),
}


def describe(name):
    sites, is_mamba = Sites(Config({"architectures": [name]}), Frame(HIDDEN, 1, 1)), name == "nemotron"
    sizes = {"heads": HEADS, "key_heads": 4, "key_dim": 8, "value_dim": 6, "norm_eps": 1e-6, "conv_bias": is_mamba}
    sites.recurrent(RecurrentSite(name="mixer", layer=0, variant="mamba2" if is_mamba else "gated_delta", **sizes))
    sections, interleave = MODULES[name][1], 4 if name == "qwen3-next" else 1
    parts = {part: sum(each) for part, each in sections.items()}
    sites.linear(0, "mixer.input", parts, HIDDEN, parallel="column", sections=sections, interleave=interleave)
    sites.linear(0, "mixer.output", {"out_proj": HIDDEN}, VALUES, parallel="row")
    return sites.collected("", 1)


def layout(tp):
    return Layout(tp=tp, ep=1, attention_dp=1, replicas=1, nodes=1, collectives="gloo")


def partial_sum(model, weights, rank, x):
    grouped, cpu = group_sites("target", model, weights.site_formats, 1), context("float32")
    group = grouped.group(grouped.recurrents[0], device="cpu", dtype="float32", phase="prefill")
    binding = type("Binding", (), {"sites": group.sites, "phase": "prefill", "kind": "recurrent", "takes": "plain"})
    with open_weights(weights) as fill:
        assembler, ranks = WeightStore(model, weights, cpu, fill), SimpleNamespace(attention=SimpleNamespace(rank=rank))
        kernels = {binding: TorchRecurrent(group.need, cpu)}
        layer = Builder(model, cpu, None, kernels, assembler, ranks).recurrent("mixer")
        into, out = (assembler.matrix(each.name, each.matrix, Shard(rank)).tensors["weight"] for each in model.linears)
    need, projected = group.need, x @ into.T
    if need.variant == "mamba2":
        z, conv_input, dt = projected.split([out.shape[1], need.channels, need.heads], dim=1)
        beta = None
    else:
        conv_input, z, beta, dt = projected.split([need.channels, out.shape[1], need.heads, need.heads], dim=1)
    state = RecurrentState(**{name: torch.empty(2, *shape) for name, (shape, _) in need.state_tensors.items()})
    sequences = RecurrentBatch(torch.tensor([1]), torch.tensor([0]), torch.tensor([0, TOKENS]))
    batch = Batch(None, None, [Span("prefill", slice(0, TOKENS), None, sequences)], {"mixer": state})
    return layer(RecurrentInputs(conv_input, z, dt, beta), batch) @ out.T


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_the_ranks_partial_sums_add_up_to_the_whole_module(tmp_path, name, tp):
    torch.manual_seed(0)
    module, x = MODULES[name][0]().eval(), torch.randn(TOKENS, HIDDEN)
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    save_file(module.state_dict(prefix="mixer."), tmp_path / "model.safetensors")
    model, plain = shard(describe(name), layout(tp)), installed_format(UNQUANTIZED)
    weights = WeightsPlan(
        source=Source(str(tmp_path)),
        files=("model.safetensors",),
        dummy=False,
        formats={UNQUANTIZED: FormatPlan(UNQUANTIZED, tuple(plain.tensors), plain.dequantize, None)},
        site_formats={site.name: UNQUANTIZED for site in model.linears},
        quantize_at_load=False,
        size=1,
    )
    total = sum(partial_sum(model, weights, rank, x) for rank in range(tp))
    torch.testing.assert_close(total, module(x[None])[0], rtol=1e-4, atol=1e-4)


def test_interleaved_sections_that_share_scales_are_refused_even_on_one_rank():
    model = describe("qwen3-next")
    (error,) = sharding_errors(model, {site.name: installed_format(FP8_BLOCK) for site in model.linears}, layout(1))
    assert "in_proj_qkvz interleaves 8 features" in error
