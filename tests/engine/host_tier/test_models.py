"""Prefixes that come back from the host tier give transformers' tokens, in every cache group, with drafts and ranks."""

from functools import cache

import pytest
import torch
from msgspec.structs import replace

from core import Engine, embedded
from core.engine.cache import host_tier
from core.engine.runner import host_copier
from core.engine.runner.host_copier import HostCopier
from core.engine.worker.startup.build import build
from core.testing.drafts import CHAIN, TREE, VOCAB, Pair, prompt
from core.testing.models import assert_matches, greedy, ranks, write_checkpoint
from core.text.frontend import Frontend, Prompt, TextSettings
from tests.support.hybrid import write_hybrid
from tests.support.hybrid_mtp import write_pair

pytestmark = pytest.mark.usefixtures("quick_probes")

TIER = {"enable_hierarchical_cache": True, "hicache_ratio": 6}
SMALL = {"max_total_tokens": 176, "page_size": 4, "max_running_requests": 3, "context_length": 120}
PROMPTS = [prompt(length) for length in (73, 75, 74)]
NGRAM = {"speculative_algorithm": "NGRAM"}
WINDOWS = {"chunked_prefill_size": 24, "swa_full_tokens_ratio": 0.6}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny, pair):
    """`model(name)` is a `Pair`, though some have no draft."""

    @cache
    def written(name):
        folder, (kind, _, family) = tmp_path_factory.mktemp("tier"), name.partition(":")
        match kind:
            case "plain":
                return Pair(*tiny(family), {}, None)
            case "hybrid":
                return Pair(folder, write_hybrid(folder, family), {}, None)
            case "hybrid-mtp":
                return write_pair(folder, family)
            case "deepseek-v4":
                config = pytest.importorskip("core_deepseek_v4.tiny").TINY
                sizes = {"vocab_size": VOCAB, "eos_token_id": 0, "num_hidden_layers": 2, "compress_ratios": [128, 4]}
                return Pair(folder, write_checkpoint(folder, config, **sizes), {}, None)
            case "minimax-m3":
                config = pytest.importorskip("core_minimax_m3.description").FAMILY.tiny_configs[kind]
                return Pair(folder, write_checkpoint(folder, config), {}, None)
        return pair(name)

    return written


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Overlap steps, make admission wait for loads, and have copies span several slabs and fills of the staging."""

    def overlapped(plan):
        host = plan.kv.host and replace(plan.kv.host, staging_bytes=10_000)
        return build(replace(plan, overlap=True, kv=replace(plan.kv, host=host)))

    monkeypatch.setattr(embedded, "build", overlapped)
    monkeypatch.setattr(host_tier, "BRIEF_LOAD_BYTES", 0)
    monkeypatch.setattr(host_copier, "SLAB_BYTES", 2**14)


@torch.inference_mode()
def lose_the_devices_cache(engine):
    """Evict everything from the device, and overwrite its memory with finite rubbish."""
    engine.generate([[1]], greedy(1))
    loop = engine._loop
    loop.scheduler.groups.host.write_ahead(loop.scheduler.pool.pages)
    while loop.step() or not loop.idle:
        pass
    loop.scheduler.pool.flush()
    if engine.plan.on_gpu:
        torch.cuda.synchronize()
    for buffers in loop._runner.buffers.groups.values():
        for each in buffers:
            each.rows[1:-1].fill_(0x3C)


def results(output):
    return output.cached_tokens, output.token_ids, output.logprobs, output.accepted_draft_tokens


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("eagle3", CHAIN),
        ("sparse_mtp", CHAIN | {"hicache_write_policy": "write_back"}),
        ("plain:gpt-oss", WINDOWS),
        ("hybrid-mtp:qwen3.5", CHAIN | {"mamba_track_interval": 64}),
        pytest.param("deepseek-v4", WINDOWS, marks=slow),
        pytest.param("plain:qwen3", {}, marks=slow),
        pytest.param("plain:qwen3", {"page_size": 1, "hicache_write_policy": "write_back"}, marks=slow),
        pytest.param("plain:deepseek-v3", {}, marks=slow),
        pytest.param("plain:mistral", WINDOWS, marks=slow),
        pytest.param("plain:gemma4", WINDOWS | {"hicache_write_policy": "write_back"}, marks=slow),
        pytest.param("mtp", TREE, marks=slow),
        pytest.param("shared_sparse_mtp", CHAIN, marks=slow),
        pytest.param("hybrid:qwen3.5", {"hicache_write_policy": "write_back"}, marks=slow),
        pytest.param("hybrid:nemotron-3-super", CHAIN | NGRAM, marks=slow),
        pytest.param("deepseek-v4", CHAIN | NGRAM | WINDOWS, marks=slow),
        pytest.param("minimax-m3", {}, marks=slow),
    ],
)
def test_evicted_and_preempted_requests_come_back_with_the_same_tokens(name, flags, model):
    own = model(name)
    engine = own.engine(**TIER | SMALL | flags, dtype="float32")
    tier = engine._loop.scheduler.groups.host
    # Two prompts fit at once, but not with their replies.
    firsts = engine.generate(PROMPTS, greedy(20))
    turns = [given + output.token_ids + prompt(3) for given, output in zip(PROMPTS, firsts, strict=True)]
    seconds = engine.generate(turns, greedy(4))
    for given, output in zip(PROMPTS + turns, firsts + seconds, strict=True):
        assert_matches(own.target, given, output)
    assert any(each.preemptions for each in firsts)
    assert min(each.cached_tokens for each in seconds) >= 64 and tier.loaded_tokens >= 64

    # A wrong draft cache would change only how many draft tokens are accepted.
    _, (from_device,) = (engine.generate(PROMPTS[:1], greedy(12)) for _ in range(2))
    lose_the_devices_cache(engine)
    loaded, (from_host,) = tier.loaded_tokens, engine.generate(PROMPTS[:1], greedy(12))
    assert results(from_host) == results(from_device) and tier.loaded_tokens - loaded == from_host.cached_tokens >= 64
    assert engine.flush_cache() and not engine.generate(PROMPTS[:1], greedy(1))[0].cached_tokens


def test_a_drafts_cache_is_among_the_buffers_and_the_plan_counts_every_byte(model):
    engine = model("eagle3").engine(**TIER | SMALL | CHAIN)
    assert {each.role for each in engine._loop._runner.buffers.groups["full"]} == {"target", "draft"}
    pools = engine._loop._runner.host_copier._pools.values()
    assert sum(len(slab) for pool in pools for slab in pool._slabs) == engine.plan.kv.host.size


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("hybrid:qwen3.5", {"tp_size": 2}),
        ("hybrid:qwen3.5", {"pp_size": 2}),
        pytest.param("hybrid:nemotron-3-super", {"pp_size": 3}, marks=slow),
        pytest.param("mtp", CHAIN | {"tp_size": 4, "attn_dp_size": 2, "max_running_requests": 6}, marks=slow),
    ],
)
def test_ranks_admit_a_request_in_the_same_step_though_their_loads_end_apart(name, flags, model, monkeypatch):
    def is_done(copier, event):
        event.polls = getattr(event, "polls", 0) + 1
        return event.polls > copier.slowness

    def work(loop, own):
        loop._runner.host_copier.slowness = 3 * own.cpu_group.rank
        frontend, outputs, steps = Frontend(plan, TextSettings(skip_tokenizer_init=True)), [], []
        for _ in range(2):
            started = [frontend.start(Prompt(each), greedy(5)) for each in PROMPTS]
            generations = {each.request.id: each for each in started}
            for each in started:
                loop.add(each.request)
            while not own.cpu_group.all_gather(torch.tensor([loop.idle])).all():
                steps.append(output := loop.step())
                for number in output.tokens.keys() | output.details.keys() if output else ():
                    generations[number].add(output.tokens.get(number, []), output.details.get(number))
            outputs = [each.take() for each in started]
        return outputs, [each and each.tokens for each in steps], loop.status(0).host_cached_tokens

    monkeypatch.setattr(HostCopier, "is_done", is_done)
    plan = ranks.plan_for(model(name).folder, **TIER | SMALL | model(name).flags | flags)
    (outputs, steps, from_host), (_, others_steps, _), *_ = ranks.on_every_rank(plan, work)
    assert steps == others_steps and from_host >= 64
    for given, output in zip(PROMPTS, outputs, strict=True):
        assert_matches(model(name).target, given, output)


@pytest.mark.parametrize("name", ["plain:qwen3", "hybrid:qwen3.5"])
@pytest.mark.gpu
def test_on_a_gpu_copies_overlap_with_graphed_steps(name, model):
    engine = Engine(model(name).folder, device="cuda", dtype="float32", skip_tokenizer_init=True, **TIER | SMALL)
    assert engine.plan.graph_batch_sizes
    engine.generate(PROMPTS, greedy(20))
    lose_the_devices_cache(engine)
    for given, output in zip(PROMPTS, engine.generate(PROMPTS, greedy(20)), strict=True):
        assert_matches(model(name).target, given, output)
        assert output.cached_tokens >= 64
