"""The MTP layer. transformers has none, so the reference puts the layer's inputs into a one-layer model of its own."""

from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import linear, rms_norm

from core import Engine, embedded
from core.engine.speculation.extension import Draft
from core.engine.speculation.speculative_step import SpeculativeStep
from core.testing.drafts import CHAIN, VOCAB, AsIfCapturing, prompt
from core.testing.models import (
    assert_matches,
    generate,
    greedy,
    plan_for,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core_deepseek_v4.tensor_names import published_name
from core_deepseek_v4.tiny import TINY

pytest.importorskip("core_spec_eagle")
pytestmark = pytest.mark.usefixtures("quick_probes")

SIZES = {"vocab_size": VOCAB, "eos_token_id": 0, "num_hidden_layers": 2, "compress_ratios": [128, 4]}
FLAGS = CHAIN | {"speculative_algorithm": "EAGLE", "dtype": "float32", "swa_full_tokens_ratio": 1}
FLAGS |= {"max_total_tokens": 512, "max_running_requests": 4, "chunked_prefill_size": 13}


def last_streams(model, tokens, first_streams=None):
    """Run a transformers model, optionally from other streams than the embeddings'. Return the last layer's."""
    seen, layers = [], model.model.layers
    with (
        layers[0].register_forward_pre_hook(lambda _, args: (first_streams is not None and (first_streams,)) or args),
        layers[-1].register_forward_hook(lambda *each: seen.append(each[-1])),
    ):
        model(torch.tensor([tokens]))
    return seen[0]


class Reference:
    def __init__(self, folder, scratch):
        self.target = write_checkpoint(folder, TINY, **SIZES, num_nextn_predict_layers=1)
        one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        self.body = write_checkpoint(scratch, TINY, **SIZES | one_layer)
        self.own = {f"{side}norm.weight": 1 + torch.randn(64) / 4 for side in "eh"}
        self.own |= {f"{side}_proj.weight": torch.randn(64, 64) / 8 for side in "eh"}
        body = {published_name(name).removeprefix("layers.0."): each for name, each in read_tensors(scratch).items()}
        draft = {f"mtp.0.{name}": each for name, each in (body | self.own).items()}
        write_tensors(folder, {published_name(name): each for name, each in read_tensors(folder).items()} | draft)
        self.folder = folder

    def _projected(self, side, x):
        normed = rms_norm(x, [64], self.own[f"{side}norm.weight"], TINY["rms_norm_eps"])
        return linear(normed, self.own[f"{side}_proj.weight"])

    @torch.no_grad()
    def chain_logits(self, text, steps):
        """Return the logits of each step of a greedy chain after `text`."""
        tokens, streams, logits = text[1:], last_streams(self.target, text[:-1]), []
        for _ in range(steps):
            embedded = self.target.model.embed_tokens(torch.tensor([tokens]))
            joined = self._projected("e", embedded)[:, :, None] + self._projected("h", streams)
            last = last_streams(self.body, tokens, joined)[:, -1:]
            logits.append(self.target.lm_head(self.body.model.norm(self.body.model.hc_head(last)))[0, 0])
            tokens, streams = [*tokens, int(logits[-1].argmax())], torch.cat([streams, last], dim=1)
        return logits


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("body"))


@pytest.fixture(scope="module")
def engine(reference):
    return Engine(reference.folder, device="cpu", skip_tokenizer_init=True, **FLAGS)


def test_each_step_of_a_chain_has_the_reference_logits_cold_and_after_a_prefix_hit(reference, engine, monkeypatch):
    from core_spec_eagle.worker import EagleWorker

    steps, propose, compute = [], EagleWorker.propose, Draft.logits
    monkeypatch.setattr(EagleWorker, "propose", lambda *args: steps.append([int(args[1].lengths)]) or propose(*args))
    monkeypatch.setattr(Draft, "logits", lambda *args: steps[-1].append(compute(*args)) or steps[-1][-1])
    for tokens, is_warm in ((prompt(30), False), (prompt(30)[:20] + prompt(3), True)):
        steps.clear()
        (output,) = engine.generate([tokens], greedy(6, temperature=1, seed=0))
        assert bool(output.cached_tokens) == is_warm and steps
        for length, *logits in steps:
            expected = reference.chain_logits((tokens + output.token_ids)[: length + 1], 3)
            torch.testing.assert_close([each.flatten() for each in logits], expected, atol=1e-3, rtol=1e-3)


def test_accepted_and_rejected_drafts_leave_the_compressors_right(reference, engine):
    prompts = [prompt(length, seed=1) for length in (3, 7, 14, 15)]
    outputs = engine.generate(prompts, greedy(24))
    for tokens, output in zip(prompts, outputs, strict=True):
        assert_matches(reference.target, tokens, output)
    assert 0 < sum(each.accepted_draft_tokens for each in outputs) < 4 * 17


def test_drafts_run_under_dp_attention_and_with_a_token_map(reference, tmp_path):
    torch.save([1, 2, 5, 7, 8], path := tmp_path / "hot.pt")
    ranks = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
    plan = plan_for(reference.folder, **FLAGS, **ranks, speculative_token_map=str(path))
    assert plan.speculation.token_map
    prompts = [prompt(18), prompt(3)]
    for tokens, output in zip(prompts, generate(plan, prompts, greedy(4)), strict=True):
        assert_matches(reference.target, tokens, output)


def test_with_tritons_kernels_the_step_matches_and_could_be_captured(reference, monkeypatch):
    build, run = embedded.build, SpeculativeStep.__call__
    factories = {
        "attention": "core_attn_dsv4.attention:TritonCompressed",
        "moe": "core.backends.triton.gemm.layers:make_moe",
    }

    def build_as_on_a_gpu(plan):
        bindings = tuple(
            replace(each, factory=factories[each.kind], need=replace(each.need, device="sm90"))
            if each.kind in factories
            else each
            for each in plan.bindings
        )
        speculation = replace(plan.speculation, host_planned=False)
        return build(replace(plan, bindings=bindings, speculation=speculation, fused_ops=True))

    def captured(self, rows, width):
        with AsIfCapturing():
            return run(self, rows, width)

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr(SpeculativeStep, "__call__", captured)
    monkeypatch.setattr("core.engine.worker.startup.probe.attention_case", Mock())  # Too slow here.
    flags = FLAGS | {"speculative_num_steps": 1, "disable_cuda_graph": True}
    engine = Engine(reference.folder, device="auto", skip_tokenizer_init=True, **flags)
    assert_matches(reference.target, prompt(3), *engine.generate([prompt(3)], greedy(2)))


@pytest.mark.gpu
def test_under_graphs_with_padding_output_and_acceptance_are_those_of_a_cpu(reference, engine):
    prompts = [prompt(length) for length in (3, 14, 33)]
    on_gpu = Engine(reference.folder, skip_tokenizer_init=True, speculative_draft_length="fixed", **FLAGS)
    assert on_gpu.plan.graph_batch_sizes and on_gpu.plan.overlap
    outputs, on_cpu = (each.generate(prompts, greedy(20)) for each in (on_gpu, engine))
    for tokens, output, expected in zip(prompts, outputs, on_cpu, strict=True):
        assert_matches(reference.target, tokens, output)
        assert output.accepted_draft_tokens == expected.accepted_draft_tokens
