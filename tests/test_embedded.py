import re
import shutil

import numpy as np
import pytest
import torch
import transformers

from core import CoreError, Engine, RequestError, SamplingParams
from core.engine.runner.runner import Runner
from core.errors import RefusedError, UsageError
from core.testing.models import assert_matches, greedy, random_prompt
from core.testing.models.families import VOCAB


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama3.1")[0]


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder, device="cpu")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_a_prompt_is_text_token_ids_or_messages(engine, tokenizer, tiny):
    text = "<user>Hi<assistant>"
    ids = tokenizer.encode(text)
    prompts = [text, ids, tuple(ids), np.array(ids), torch.tensor(ids), [{"role": "user", "content": "Hi"}]]
    for output in engine.generate(prompts, greedy()):
        assert_matches(tiny("llama3.1")[1], ids, output)
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
        assert (output.prompt_tokens, output.completion_tokens, output.finish_reason) == (len(ids), 8, "length")


def test_without_a_limit_a_reply_fills_the_context(engine):
    (output,) = engine.generate([random_prompt(250)], SamplingParams(ignore_eos=True))
    assert output.completion_tokens == 6


def test_streams_add_up_to_the_whole_even_when_other_calls_come_between(engine):
    first, second = engine.stream("one", greedy(12)), engine.stream("two", greedy(20))
    pieces = [[next(first)], [next(second)]]
    wholes = engine.generate(["one", "two"], [greedy(12), greedy(20)])
    for own, stream, whole in zip(pieces, (first, second), wholes, strict=True):
        own += stream
        assert "".join(each.text for each in own) == whole.text
        assert [token for each in own for token in each.token_ids] == whole.token_ids
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]


def test_closing_a_stream_aborts_its_request(engine, monkeypatch):
    stream = engine.stream("Hi", greedy(200))
    next(stream)
    assert not engine.flush_cache()
    stream.close()
    monkeypatch.setattr(Runner, "start", lambda *_: pytest.fail("the request is still running"))
    assert engine.flush_cache()


def test_an_engine_that_was_interrupted_in_a_step_gives_no_more_text(folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(folder, device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "start", interrupt)
        engine.generate([random_prompt(40)], greedy())
    with pytest.raises(CoreError, match="interrupted"):
        engine.generate([random_prompt(40)], greedy())


@pytest.mark.parametrize(
    ("prompts", "params"),
    [
        *((prompts, None) for prompts in ("Hi", [1, 2], [{"role": "user", "content": "Hi"}])),
        *((["Hi", bad], None) for bad in ("", [], [VOCAB], [1.0], [True], b"Hi", None, [[1]], np.array(1), [1] * 256)),
        (["Hi"], [greedy(), greedy()]),
        (["Hi"], {"temperature": 0}),
        (["Hi"], greedy(logit_bias={VOCAB: 1})),
    ],
)
def test_a_bad_call_raises_and_leaves_the_engine_idle(engine, prompts, params):
    with pytest.raises(RequestError):
        engine.generate(prompts, params)
    assert engine.flush_cache()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [None, "1", float("nan"), 10**400, True]),
        ("max_tokens", [1.0, True, -1]),
        ("logit_bias", [None, [1], {1.5: 1}, {"1": 1}, {1: float("inf")}]),
        ("stop", [None, 1, [1], [b"a"]]),
        ("stop_token_ids", [None, 1, "1", [1.5], [True]]),
    ],
)
def test_sampling_params_refuse_a_bad_value_by_name(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name):
            SamplingParams(**{name: value})


def test_sampling_params_take_numpy_values_and_keep_their_own_copy():
    bias = {np.int64(1): np.float32(2)}
    params = SamplingParams(top_k=np.int64(3), logit_bias=bias, stop_token_ids=np.array([4]))
    bias[VOCAB] = 1
    assert params == SamplingParams(top_k=3, logit_bias={1: 2.0}, stop_token_ids=[4])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"context_lenght": 8}, "did you mean context_length"),
        ({"dtype": "int3"}, "--dtype cannot be"),
        ({"gpu": "H100"}, "core plan"),
        ({"port": 8000}, "core serve"),
    ],
)
def test_a_bad_keyword_is_named(folder, flags, message):
    with pytest.raises(UsageError, match=message):
        Engine(folder, **flags)


def test_a_refused_stack_raises_the_report_before_anything_is_built(folder, monkeypatch):
    monkeypatch.setattr("core.embedded.build", lambda _: pytest.fail("it was built"))
    with pytest.raises(RefusedError, match=r"(?s)Refused.*nonesuch.*Fix"):
        Engine(folder, device="cpu", attention_backend="nonesuch")


def test_a_template_file_replaces_the_models_and_a_grammar_waits_for_the_reasoning(tmp_path, folder):
    """The tags are special tokens here, which must not vanish from the text."""
    shutil.copytree(folder, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}<think>", encoding="utf-8-sig")
    engine = Engine(tmp_path / "model", device="cpu", chat_template=str(template))
    bias = {tokenizer.convert_tokens_to_ids("</think>"): 3}
    params = [SamplingParams(regex="[0-9]{3}", seed=seed, logit_bias=bias, ignore_eos=True) for seed in range(4)]
    outputs = engine.generate([[{"role": "user", "content": "Hi"}]] * 4, params)
    assert all(re.fullmatch(r"(?s).*</think>\n*[0-9]{3}", each.text) for each in outputs)
    assert {(each.prompt_tokens, each.finish_reason) for each in outputs} == {(3, "stop")}
    assert not all(each.text.startswith("</think>") for each in outputs)

    template.write_text("{% for %}")
    with pytest.raises(UsageError, match=r"--chat-template .* does not work"):
        Engine(folder, device="cpu", chat_template=str(template))
