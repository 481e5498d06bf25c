"""A pair of workers gives the tokens and logprobs of transformers, and the draft's acceptance of a plain server."""

import asyncio
import itertools
import json

import pytest
import torch
from msgspec.structs import replace

from core import Engine, SamplingParams
from core.engine.disaggregation import receiver
from core.engine.disaggregation.regions import sources_of
from core.engine.runner.runner import Runner
from core.engine.speculation.extension import Draft
from core.testing.drafts import CHAIN, TREE, prompt
from core.testing.models import assert_matches, greedy, plan_for, write_checkpoint
from core.testing.models.media import MediaOracle, picture, spelled, user_message
from core_deepseek_v4.tiny import TINY as DEEPSEEK_V4
from tests.support.adapters import write_adapters
from tests.support.hybrid import write_hybrid
from tests.support.hybrid_mtp import write_pair
from tests.support.server import as_output
from tests.support.workers import Worker, through, until

TEXT = prompt(150)
HOST_TIER = {"enable_hierarchical_cache": True, "enable_memory_saver": True}
TWO_GROUPS = {"tp_size": 2, "attn_dp_size": 2, "max_running_requests": 8}
slow = pytest.mark.slow


def request(tokens, count=6, **fields):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 2} | fields


async def check(workers, model, *prompts, count=6, **fields):
    """Run prompts at once, compare each with transformers, and return their `meta_info`."""
    replies = await asyncio.gather(*(through(*workers, request(each, count, **fields)) for each in prompts))
    for tokens, (prefilled, decoded) in zip(prompts, replies, strict=True):
        assert (prefilled.status_code, decoded.status_code) == (200, 200), (prefilled.text, decoded.text)
        assert prefilled.json()["output_ids"] == prefilled.json()["meta_info"]["input_token_logprobs"] == []
        assert_matches(model, tokens, as_output(decoded.json()))
    return [decoded.json()["meta_info"] for _, decoded in replies]


@pytest.fixture
def prefilled(monkeypatch):
    """The prompt tokens that each runner has computed."""
    counts, start = {}, Runner.start

    def counting(self, step):
        counts[self] = counts.get(self, 0) + sum(len(chunk.tokens) for chunk in step.chunks if chunk.request_index)
        return start(self, step)

    monkeypatch.setattr(Runner, "start", counting)
    return lambda worker: sum(counts.get(it._runner, 0) for it in worker.ranks.loops if not it.ranks.attention.rank)


def overlapped(plan):
    return replace(plan, overlap=True)


async def exercise(folder, model, prefilled, prefill, decode, change=lambda plan: plan):
    """Cover chunks, hits on either side, prompt logprobs and preemption."""
    shared = {"page_size": 4, "context_length": 192, "change": change}
    prefill = Worker(folder, "prefill", **shared | {"chunked_prefill_size": 64} | prefill)
    decode = Worker(folder, "decode", **shared | {"max_total_tokens": 208, "swa_full_tokens_ratio": 1} | decode)
    async with prefill, decode:
        workers = prefill, decode
        await check(workers, model, TEXT[:139], count=12)
        assert (prefilled(prefill), prefilled(decode)) == (138, 1)
        # Only the prefill worker has this prefix, and then both have most of the next ones.
        assert await decode.dispatcher.flush_cache()
        (hit,) = await check(workers, model, TEXT)
        assert hit["cached_tokens"] >= 128 or prefill.plan.layout.attention_dp > 1
        await check(workers, model, TEXT, TEXT[:65], TEXT[:70] + prompt(9), prompt(1), prompt(2), prompt(5))
        assert prefilled(decode) == 8 or decode.total("preemptions")
        await check(workers, model, prompt(30), count=1, logprob_start_len=11)
        # Four of these prompts all but fill a pool, so any one reply forces a preemption.
        crowd = [prompt(48, seed) for seed in range(4 * decode.plan.layout.attention_dp)]
        await check(workers, model, *crowd, count=28)
        assert decode.total("preemptions")


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        pytest.param("qwen2", {"tp_size": 2}, {}, id="sliding-2-to-1"),
        pytest.param("qwen3", {}, {"tp_size": 4}, id="dense-1-to-4", marks=slow),
        pytest.param("qwen3", {"tp_size": 4}, {}, id="dense-4-to-1", marks=slow),
        pytest.param("qwen3", {"page_size": 1}, {"page_size": 1, "speculative_algorithm": "NGRAM"}, marks=slow),
        pytest.param("qwen2", HOST_TIER, HOST_TIER, id="host-tier", marks=slow),
        pytest.param("mistral", {}, {}, id="all-sliding", marks=slow),
        pytest.param("deepseek-v3", {"tp_size": 2}, TWO_GROUPS, id="mla-dp", marks=slow),
        pytest.param("deepseek-v3", TWO_GROUPS, {"tp_size": 2}, id="dp-mla", marks=slow),
        pytest.param("deepseek-v3.2", {}, {}, id="indexer", marks=slow),
        pytest.param("gemma4-small", {}, {}, id="shared-kv", marks=slow),
    ],
)
def test_a_pair_matches_transformers(family, prefill, decode, tiny, prefilled):
    asyncio.run(exercise(*tiny(family), prefilled, prefill, decode))


@slow
def test_compressed_attention_carries_its_entries_and_unfinished_groups(tmp_path, prefilled):
    asyncio.run(exercise(tmp_path, write_checkpoint(tmp_path, DEEPSEEK_V4), prefilled, {}, {}))


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("qwen3.5", {}, {"tp_size": 2, "speculative_algorithm": "NGRAM"}),
        pytest.param("nemotron-3-super", {"tp_size": 2}, {}, marks=slow),
    ],
)
def test_a_recurrent_state_crosses_to_another_tp_size_and_ring_size(family, prefill, decode, tmp_path, prefilled):
    asyncio.run(exercise(tmp_path, write_hybrid(tmp_path, family), prefilled, prefill, decode))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mtp", {"speculative_num_steps": 1}),
        pytest.param("mtp", CHAIN, marks=slow),
        pytest.param("eagle3", TREE, marks=slow),
        pytest.param("qwen3.5", CHAIN, marks=slow),
    ],
)
def test_the_drafts_cache_crosses_too(name, shape, pair, tmp_path, prefilled):
    """A draft with a wrong cache costs only speed, so its logits are compared with those on a plain server."""
    pair = write_pair(tmp_path, name) if name == "qwen3.5" else pair(name)
    logits = []
    with pytest.MonkeyPatch.context() as patch:
        original = Draft.logits
        patch.setattr(Draft, "logits", lambda self, states: logits.append(out := original(self, states)) or out)
        pair.engine(**shape).generate([TEXT[:139]], greedy(12))
        plain, logits[:] = list(logits), []
        flags = pair.flags | shape
        asyncio.run(exercise(pair.folder, pair.target, prefilled, pair.flags, flags, overlapped))
    assert plain
    torch.testing.assert_close(logits[: len(plain)], plain, atol=1e-3, rtol=0)


def test_kv_is_read_in_pieces_while_later_chunks_are_still_to_be_computed(tiny, monkeypatch):
    folder, model = tiny("qwen3")
    monkeypatch.setattr(receiver, "STAGING_BYTES", 3000)

    async def run():
        async with Worker(folder, "prefill", chunked_prefill_size=32) as prefill, Worker(folder, "decode") as decode:
            (sender,), (reader,) = prefill.ranks.loops, decode.ranks.loops
            keys = reader._runner.buffers.groups["full"][0].tensor
            step, may_go_on = sender.step, []
            sender.step = lambda: step() if may_go_on or not sender.status(0).running else None
            reply = asyncio.ensure_future(check((prefill, decode), model, TEXT))
            await until(lambda: keys.flatten(0, 1).flatten(1).any(dim=1).sum() == 32)
            may_go_on.append(True)
            await reply

    asyncio.run(run())


def test_sampling_grammars_and_every_route_give_what_a_plain_server_does(tiny):
    folder, _ = tiny("qwen3")
    chat = [{"role": "user", "content": "Is it so?"}]
    sampling = {"seed": 5, "max_tokens": 8, "presence_penalty": 1.5, "regex": "[a-f]{4,20}"}
    plain = Engine(folder, device="cpu")
    expected = [
        each.text for each in plain.generate([chat] * 2, [SamplingParams(**sampling | {"seed": n}) for n in (5, 6)])
    ]
    texts = [each.text for each in plain.generate(["one", "and two"], SamplingParams(**sampling))]

    async def run():
        flags = {"skip_tokenizer_init": False}
        async with Worker(folder, "prefill", **flags) as prefill, Worker(folder, "decode", **flags) as decode:
            lists = {"bootstrap_host": ["127.0.0.1"] * 2, "bootstrap_port": [prefill.handoffs.port] * 2}
            body = {"messages": chat, "n": 2, "bootstrap_room": [1, 2]} | sampling | lists
            first, reply = await through(prefill, decode, body, "/v1/chat/completions")
            assert first.json()["usage"]["completion_tokens"] == 0
            assert [each["message"]["content"] for each in reply.json()["choices"]] == expected
            # For a batch of texts the router gives one room.
            body = {"prompt": ["one", "and two"], "stream": True} | sampling
            first, reply = await through(prefill, decode, body, "/v1/completions")
            assert first.status_code == 200
            choices = [json.loads(each[6:])["choices"][0] for each in reply.text.split("\n\n")[:-2]]
            assert ["".join(each["text"] for each in choices if each["index"] == n) for n in (0, 1)] == texts

    asyncio.run(run())


@slow
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4-moe"], ids=["mrope", "bidirectional"])
def test_a_prompt_with_an_image_gives_what_a_plain_server_does(family, tmp_path):
    flags = {"enable_multimodal": True, "skip_tokenizer_init": False, "max_total_tokens": 512, "page_size": 4}
    MediaOracle(tmp_path, write_checkpoint(tmp_path, family), plan_for(tmp_path, **flags).towers)
    chats = [[user_message(spelled(prompt(9)), picture(0), *ending)] for ending in ([spelled(prompt(5))], [])]
    expected = Engine(tmp_path, device="cpu", **flags).generate(chats, greedy())

    async def run():
        async with Worker(tmp_path, "prefill", **flags) as prefill, Worker(tmp_path, "decode", **flags) as decode:
            for chat, plain in zip(chats, expected, strict=True):
                body = {"messages": chat, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
                _, reply = await through(prefill, decode, body, "/v1/chat/completions")
                logprobs = [each["logprob"] for each in reply.json()["choices"][0]["logprobs"]["content"]]
                assert logprobs == pytest.approx([each.value for each in plain.logprobs], abs=1e-4)

    asyncio.run(run())


@slow
def test_adapters_are_matched_by_name_whatever_order_they_were_loaded_in(tiny, tmp_path):
    folder, model = tiny("qwen3")
    paths, oracles = write_adapters(tmp_path, model)
    prefill = Worker(folder, "prefill", lora_paths=paths | {"unlike": paths["qv"]})
    decode = Worker(folder, "decode", lora_paths={"unlike": paths["all"]} | dict(reversed(paths.items())))

    async def run():
        async with prefill, decode:
            for name, oracle in oracles.items():
                await check((prefill, decode), oracle, TEXT[:40], lora_path=name)
            for reply in await through(prefill, decode, {"input_ids": TEXT[:40], "lora_path": "unlike"}):
                assert reply.status_code == 503 and "different LoRA adapters" in reply.text

    asyncio.run(run())


def test_every_head_is_read_from_a_rank_that_holds_it():
    for total, ranks, source_ranks in itertools.product((1, 2, 6, 8, 24), *[(1, 2, 3, 4, 8, 16)] * 2):
        if any(total % each and each % total for each in (ranks, source_ranks)):
            continue

        def held(rank, size, total=total):
            return [rank * total // size + head for head in range(max(total // size, 1))]

        for rank in range(ranks):
            own = held(rank, ranks)
            sources = list(sources_of(len(own), rank, ranks, source_ranks))
            assert [head for _, heads in sources for head in heads] == list(range(len(own)))
            assert all(own[head] in held(source, source_ranks) for source, heads in sources for head in heads)
