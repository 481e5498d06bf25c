"""DFlash against transformers. Verification makes the output right even if the draft is wrong, so both are compared."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from core import embedded
from core.engine.speculation.extension import BlockDraft
from core.engine.speculation.speculative_step import SpeculativeStep
from core.errors import RefusedError
from core.testing.drafts import HIDDEN, VOCAB, AsIfCapturing, Pair, prompt
from core.testing.models import (
    assert_matches,
    edit_config,
    generate,
    greedy,
    plan_for,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from core_spec_dflash.worker import DFlashWorker

pytestmark = pytest.mark.usefixtures("quick_probes")

BLOCK, MASK, WINDOW = 5, 11, 6
MUSE = "MuseGlimmerAssistantModel"
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
PAIRS = {
    "dense": ("qwen3", {}),
    "moe": ("qwen3-moe", {"input_embedding_scale": 3.0}),
    "hybrid": ("qwen3-next", {}),
    "mla": ("deepseek-v3", {}),
    "causal window": ("qwen3", MIXED),
    "muse": ("qwen2", MIXED | {"architectures": [MUSE]}),
}
"""Each target's family, and the changes to its draft's config. The Qwen2 target has a sliding window of its own."""


@dataclass
class Oracle:
    """transformers' DFlash network, which recomputes the whole context on each call."""

    network: Any
    target: Any
    config: dict

    @torch.no_grad()
    def logits(self, text, block=BLOCK):
        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
        context = torch.cat([states[layer + 1] for layer in self.network.config.target_layer_ids], dim=-1)
        embedded = self.target.get_input_embeddings()(torch.tensor([[text[-1], *[MASK] * (block - 1)]]))
        positions = torch.arange(len(text) - 1 + block)
        distances = positions[-block:, None] - positions
        if self.config["architectures"] == [MUSE]:
            masks = torch.ones(1, len(positions), dtype=torch.long)
            cache = transformers.cache_utils.DFlashCache(config=self.network.config)
            cache.set_previous_accepted_tokens(len(text) - 1)
        else:
            causal = torch.where((distances >= 0) & (distances < WINDOW), 0, -torch.inf)[None, None]
            masks, cache = {"full_attention": None, "sliding_attention": causal}, None
        embedded *= self.config.get("input_embedding_scale", 1)
        hidden_states = self.network(embedded, context, masks, positions[None], cache).last_hidden_state
        return self.target.lm_head(hidden_states[0, 1:])


def write_pair(folder, family, changes):
    target = write_checkpoint(folder, family, vocab_size=VOCAB, eos_token_id=0, num_hidden_layers=4)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 80, "num_hidden_layers": 2, "max_position_embeddings": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-2}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "layer_types": ["full_attention"] * 2}
    own = {"mask_token_id": MASK, "target_layer_ids": [2, 0]}
    config = {"architectures": ["DFlashDraftModel"], "block_size": BLOCK} | sizes | changes
    network = transformers.MuseGlimmerAssistantModel(
        transformers.MuseGlimmerAssistantConfig(**config, **own, attn_implementation="eager")
    ).eval()
    generator = torch.Generator().manual_seed(1)
    for name, tensor in (tensors := network.state_dict()).items():
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * tensor.shape[-1] ** -0.5 + ("norm" in name))
    (draft := folder / "draft").mkdir()
    if config["architectures"] == [MUSE]:
        network.save_pretrained(draft)
    else:
        published = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
        save_file({published.get(name, name): each for name, each in tensors.items()}, draft / "model.safetensors")
        (draft / "config.json").write_text(json.dumps(config | {"dflash_config": own, "num_target_layers": 4}))
    flags = {"speculative_algorithm": "DFLASH", "speculative_draft_model_path": str(draft)}
    return Pair(folder, target, flags, Oracle(network, target, config))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return cache(lambda name: write_pair(tmp_path_factory.mktemp("pair"), *PAIRS[name]))


@pytest.fixture
def steps(monkeypatch):
    """Record each speculative step's sequence length, draft logits and draft tokens. Run one request at a time."""
    seen, propose, compute = [], DFlashWorker.propose, BlockDraft.logits

    def computing(self, hidden_states):
        self.recorded = compute(self, hidden_states)
        return self.recorded

    def proposing(self, requests):
        proposed = propose(self, requests)
        seen.append((requests.lengths.clone(), self._draft.recorded, proposed.tokens))
        return proposed

    monkeypatch.setattr(BlockDraft, "logits", computing)
    monkeypatch.setattr(DFlashWorker, "propose", proposing)
    return seen


def assert_drafts_match(made, tokens, output, steps, block=BLOCK):
    text, real = tokens + output.token_ids, [each for each in steps if len(tokens) <= each[0][0]]
    assert real
    for lengths, logits, proposed in real:
        if (length := int(lengths[0])) < len(text):  # With overlap, one more step runs after the last.
            expected = made.draft.logits(text[: length + 1], block)
            torch.testing.assert_close(logits[0].cpu(), expected, atol=2e-4, rtol=2e-4)
            assert proposed[0].tolist() == expected.argmax(dim=-1).tolist()
    steps.clear()


@pytest.mark.parametrize("name", PAIRS)
def test_every_block_has_the_oracles_logits_cold_and_after_a_prefix_hit(name, pair, steps):
    made, accepted = pair(name), 0
    engine = made.engine(chunked_prefill_size=64 if name == "hybrid" else 24, page_size=4)
    first = prompt(70)
    # The second prompt leaves the first at a page's end. The whole page hits, since no KV depends on the next token.
    for tokens, cached in ((first, 0), ([*first[:64], (first[64] + 1) % VOCAB, *prompt(4)], 64), ([3], 0)):
        steps.clear()
        (output,) = engine.generate([tokens], greedy(10, temperature=1, seed=len(tokens)))
        assert output.cached_tokens == cached
        assert_drafts_match(made, tokens, output, steps)
        accepted += output.accepted_draft_tokens
    assert accepted


@pytest.mark.parametrize("name", ["dense", "moe", "hybrid", "muse"])
def test_output_is_that_without_speculation_when_batched_and_preempted(name, pair):
    cramped = {"chunked_prefill_size": 16, "page_size": 4, "max_total_tokens": 112, "context_length": 64}
    prompts = [prompt(37), prompt(1), prompt(37)[:22] + prompt(3), prompt(9)]
    params = [greedy(None), greedy(41, temperature=2, seed=1), greedy(30), greedy(30, temperature=2, seed=2)]
    outputs = pair(name).engine(**cramped, swa_full_tokens_ratio=1).generate(prompts, params)
    plain = pair(name).engine(speculative_algorithm=None, context_length=64).generate(prompts, params)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in plain]
    assert_matches(pair(name).target, prompts[0], outputs[0])
    assert any(each.preemptions for each in outputs) and any(each.accepted_draft_tokens for each in outputs)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("hybrid", {"tp_size": 2}),
        ("dense", {"tp_size": 4}),
        ("moe", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
    ],
)
def test_several_ranks_draft_as_one_does(name, ranks, pair, steps):
    made = pair(name)
    (output,) = generate(plan_for(made.folder, **made.flags, **ranks), [prompt(9)], greedy(10))
    assert_matches(made.target, prompt(9), output)
    assert_drafts_match(made, prompt(9), output, steps)


def count_upwards(made):
    """Rewrite a target so that each token is followed by the next, and its draft so that it knows.

    Masks are all alike, so each must find its answer in the context: the token `BLOCK` positions back, plus `BLOCK`.
    Head 0 of layer 0 has constant queries and keys, from biases, whose rotations agree only at that distance.
    """
    tokens, pairs = torch.arange(VOCAB), 8
    target = {name: torch.full_like(each, "norm" in name) for name, each in read_tensors(made.folder).items()}
    target["model.embed_tokens.weight"][tokens, tokens] = 1
    target["lm_head.weight"][(tokens + 1) % VOCAB, tokens] = 10
    write_tensors(made.folder, target)

    folder, attention = made.folder / "draft", "layers.0.self_attn"
    draft = {name: torch.full_like(each, "norm" in name) for name, each in read_tensors(folder).items()}
    draft |= {
        name.replace("weight", "bias"): torch.zeros(len(each))
        for name, each in draft.items()
        if "attn" in name and "proj" in name
    }
    angles = -BLOCK * 300.0 ** (-torch.arange(pairs) / pairs)
    draft["fc.weight"][tokens, tokens] = 1
    draft[f"{attention}.q_proj.bias"][: 2 * pairs] = torch.cat([angles.cos(), angles.sin()])
    draft[f"{attention}.k_proj.bias"][:pairs] = 1
    draft[f"{attention}.q_norm.weight"] *= 100
    draft[f"{attention}.v_proj.weight"][tokens, tokens] = 1
    draft[f"{attention}.o_proj.weight"][(tokens + BLOCK - 1) % VOCAB, tokens] = 10  # The head adds the last 1.
    write_tensors(folder, draft)
    edit_config(folder, attention_bias=True)


def test_a_draft_built_to_be_right_has_every_token_accepted(tmp_path):
    count_upwards(made := write_pair(tmp_path, *PAIRS["dense"]))
    prompts = [[n % VOCAB for n in range(length)] for length in (BLOCK, 7, 30)]
    outputs = made.engine(chunked_prefill_size=8).generate(prompts, greedy(41))
    for tokens, output in zip(prompts, outputs, strict=True):
        assert output.token_ids == [(len(tokens) + n) % VOCAB for n in range(41)]
        assert (output.decode_steps, output.accepted_draft_tokens) == (8, 32)


def test_with_tritons_kernels_and_overlap_the_step_could_be_captured(pair, steps, monkeypatch):
    build, run, factory = embedded.build, SpeculativeStep.__call__, "core.backends.triton.attention.factory:make_kernel"

    def build_as_on_a_gpu(plan):
        bindings = tuple(replace(each, factory=factory) if each.phase == "verify" else each for each in plan.bindings)
        speculation = replace(plan.speculation, host_planned=False)
        return build(replace(plan, bindings=bindings, speculation=speculation, fused_ops=True, overlap=True))

    def captured(self, rows, width):
        with AsIfCapturing():
            return run(self, rows, width)

    monkeypatch.setattr(embedded, "build", build_as_on_a_gpu)
    monkeypatch.setattr(SpeculativeStep, "__call__", captured)
    engine = pair("muse").engine(device="auto", dtype="float32", max_total_tokens=256, disable_cuda_graph=True)
    steps.clear()
    (output,) = engine.generate([prompt(9)], greedy(3))
    assert_matches(pair("muse").target, prompt(9), output)
    assert_drafts_match(pair("muse"), prompt(9), output, steps)


@pytest.mark.gpu
def test_under_graphs_with_padding_output_and_acceptance_are_those_of_a_cpu(pair):
    made, prompts = pair("hybrid"), [prompt(5 + 7 * n) for n in range(5)]
    params = [greedy(20 + 3 * n, temperature=0) for n in range(5)]
    limits = {"max_total_tokens": 1024, "max_running_requests": 4}
    engine = made.engine(device="cuda", dtype="float32", speculative_draft_length="fixed", **limits)
    assert engine.plan.graph_batch_sizes and engine.plan.overlap
    outputs, on_cpu = engine.generate(prompts, params), made.engine().generate(prompts, params)
    for each, output in zip(prompts, outputs, strict=True):
        assert_matches(made.target, each, output)
    accepted = [[each.accepted_draft_tokens for each in own] for own in (outputs, on_cpu)]
    assert accepted[0] == accepted[1] and any(accepted[0])


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ({}, BLOCK),
        ({"speculative_num_draft_tokens": 3, "speculative_num_steps": 1}, 3),
        ({"speculative_dflash_block_size": 8, "speculative_num_steps": 3, "speculative_eagle_topk": 4}, 8),
    ],
)
def test_either_flag_or_else_the_config_sizes_the_block(flags, tokens, pair, steps):
    engine = pair("dense").engine(**flags)
    assert {(each.phase, each.need.mask) for each in engine.plan.bindings if each.role == "draft" and each.phase} == {
        ("verify", "block")
    }
    steps.clear()
    (output,) = engine.generate([prompt(6)], greedy(4))
    assert_drafts_match(pair("dense"), prompt(6), output, steps, tokens)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"hidden_size": 32}, {}, "hidden_size is 32, but the target's is 64"),
        ({"num_target_layers": 40}, {}, "num_target_layers is 40, but the target's is 4"),
        ({"dflash_config": {"mask_token_id": 12, "target_layer_ids": [2, 0]}}, {}, "the target has 12 tokens"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [4, 0]}}, {}, "the target has 4 layers"),
        ({"dflash_config": {"target_layer_ids": [2, 0]}}, {}, "dflash_config.mask_token_id is missing"),
        ({"dflash_config": {"markov_rank": 256}}, {}, "this is DSpark"),
        ({"selector_rank": 256}, {}, "this is DFlash2"),
        ({}, {"speculative_dflash_block_size": 4, "speculative_num_draft_tokens": 8}, "both set the size of the block"),
        ({}, {"speculative_draft_model_path": None}, "DFLASH needs a DFlash draft"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_the_cause(changes, flags, message, pair, tmp_path):
    config = json.loads((pair("hybrid").folder / "draft" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(RefusedError) as refusal:
        pair("hybrid").engine(**{"speculative_draft_model_path": str(tmp_path), "load_format": "dummy"} | flags)
    assert message in " ".join(str(refusal.value).split())
