"""What `Engine` offers a trainer besides updates: samples, tools, pauses, async calls and several ranks."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from core import CoreError, Engine, RequestError, SamplingParams, embedded
from core.engine.worker.startup.build import build
from core.testing.models import assert_matches, greedy, random_prompt
from core.text.generation import Output
from tests.support.scripted import CITY, write_scripted
from tests.support.training import PROMPT, assert_serves, trained


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama3.1")[1]


@pytest.fixture(scope="module")
def overlapping(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedded, "build", lambda plan: build(replace(plan, overlap=True)))
        flags = {"enable_memory_saver": True, "enable_hierarchical_cache": True}  # Both tiers must forget old KV.
        return Engine(tiny("llama3.1")[0], device="cpu", page_size=4, max_total_tokens=512, **flags)


@pytest.fixture
def engine(overlapping, model):
    overlapping.update_weights(model.state_dict(), "old")
    yield overlapping
    assert overlapping.flush_cache() and overlapping._loop.free_tokens == 512


def joined(outputs):
    tokens = [token for each in outputs for token in each.token_ids]
    return Output(token_ids=tokens, logprobs=[entry for each in outputs for entry in each.logprobs])


def test_n_samples_follow_their_prompt_with_consecutive_seeds(engine, capsys):
    outputs = engine.generate(["a", "bb"], SamplingParams(max_tokens=6, seed=5), n=2, use_tqdm=True)
    alone = [engine.generate([text], SamplingParams(max_tokens=6, seed=s))[0] for text in ("a", "bb") for s in (5, 6)]
    assert [each.token_ids for each in outputs] == [each.token_ids for each in alone]
    assert outputs[0].token_ids != outputs[1].token_ids
    assert capsys.readouterr().err.count("4/4") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.generate(["a", "b", ""]), r"prompts\[2\]: the prompt is empty"),
        (lambda engine: engine.generate(["a"], n=0), "n must be"),
        (lambda engine: engine.generate(["a"], tools=[]), "tools applies only to a prompt of chat messages"),
        (lambda engine: engine.generate(["a"], temperature=0), "temperature is neither"),
        (lambda engine: engine.pause_generation("later"), "mode is invalid"),
        (lambda engine: engine.release_memory_occupation(["all"]), "tags is invalid"),
        (lambda engine: engine.update_weights({}), "no tensors"),
    ],
)
def test_a_bad_call_names_its_cause(engine, call, message):
    with pytest.raises(RequestError, match=message):
        call(engine)


def test_a_tool_loop_runs_on_the_parsed_messages(tmp_path):
    write_scripted(tmp_path)
    engine, cities = Engine(tmp_path, device="cpu", reasoning_parser="qwen3"), []
    chat = [{"role": "user", "content": "Weather?"}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    while "tool_calls" in (message := list(engine.stream(chat, SamplingParams(top_k=1), tools=tools))[-1].message):
        cities += [json.loads(each["function"]["arguments"])["city"] for each in message["tool_calls"]]
        replies = [{"role": "tool", "tool_call_id": each["id"], "content": "Rain"} for each in message["tool_calls"]]
        chat += [message, *replies]
    assert (cities, message["content"]) == (["Kiel", "Rome", "Oslo"], "Rain in all three.")
    assert (chat[1]["reasoning_content"], chat[1]["content"]) == ("One city at a time.", "I will look.")


def test_an_update_lets_open_streams_finish_on_the_old_weights(engine, model):
    stream = engine.stream(PROMPT, greedy(12))
    first = next(stream)
    engine.update_weights(trained(model).state_dict(), "new")
    rest = list(stream)
    assert_matches(model, PROMPT, joined([first, *rest]))
    assert rest[-1].weight_version == "old"


def test_a_retracted_request_goes_on_under_the_new_weights_even_after_a_release(engine, model):
    stream, new = engine.stream(PROMPT, greedy(12)), trained(model)
    early = [next(stream)]
    engine.pause_generation("retract")
    with pytest.raises(RequestError, match="paused"):
        engine.generate(["a"])
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights(new.state_dict(), "new")
    engine.continue_generation()
    whole = joined([*early, *(rest := list(stream))])
    old = 2  # The step that was in flight at the pause still had the old weights.
    assert_matches(model, PROMPT, Output(token_ids=whole.token_ids[:old], logprobs=whole.logprobs[:old]))
    later = Output(token_ids=whole.token_ids[old:], logprobs=whole.logprobs[old:])
    assert_matches(new, PROMPT + whole.token_ids[:old], later)
    assert (rest[-1].preemptions, rest[-1].weight_version, rest[-1].completion_tokens) == (1, "new", 12)


def test_kv_that_is_kept_in_place_across_an_update_is_never_shared(engine, model):
    stream, new = engine.stream(PROMPT, greedy(12)), trained(model)
    next(stream)
    engine.pause_generation("in_place")
    with pytest.raises(RequestError, match="holding KV"):
        engine.release_memory_occupation()
    engine.update_weights(new.state_dict())
    engine.continue_generation()
    assert list(stream)[-1].preemptions == 0
    assert assert_serves(engine, new).cached_tokens == 0


def test_coroutines_share_steps_and_wait_out_a_pause(engine, model):
    prompts = [random_prompt(9, seed) for seed in range(5)]

    async def main():
        stream = engine.async_stream(PROMPT, greedy(200))
        await anext(stream)
        await asyncio.to_thread(engine.pause_generation, "abort")
        assert [each async for each in stream][-1].finish_reason == "abort"
        calls = [asyncio.create_task(engine.async_generate([each], greedy(), n=2)) for each in prompts]
        endless = asyncio.create_task(engine.async_generate([PROMPT], greedy(200)))
        while len(engine._driver.unfinished) < 11:
            await asyncio.sleep(0.001)
        with pytest.raises(RequestError, match=r"prompts\[0\]"):
            await engine.async_generate([""])
        endless.cancel()
        await asyncio.wait([endless])
        assert await engine.async_generate([]) == [] and len(engine._driver.unfinished) == 10
        await asyncio.to_thread(engine.continue_generation)
        return await asyncio.gather(*calls)

    for prompt, outputs in zip(prompts, asyncio.run(main()), strict=True):
        assert len(outputs) == 2
        assert_matches(model, prompt, outputs[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"tp_size": 2, "ep_size": 2}, {"tp_size": 2, "moe_a2a_backend": "torch"}, {"dp_size": 2}, {"pp_size": 2}]
)
def test_several_ranks_generate_and_take_updates(flags, tiny):
    folder, model = tiny("qwen3-moe")
    new, prompts = trained(model), [random_prompt(9, seed) for seed in range(4)]
    with Engine(folder, device="cpu", enable_memory_saver=True, max_total_tokens=512, **flags) as engine:
        assert_serves(engine, model)
        assert engine.generate(["a"], SamplingParams(regex="xy"))[0].text == "xy"
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.update_weights(new.state_dict(), "1")
        for prompt, output in zip(prompts, asyncio.run(engine.async_generate(prompts, greedy())), strict=True):
            assert_matches(new, prompt, output)
        assert engine.flush_cache()
        processes = list(engine._loop._processes._processes.values())
    assert [each.poll() is not None for each in processes] == [True, True]
    with pytest.raises(CoreError, match="shut down"):
        engine.generate(["a"])
