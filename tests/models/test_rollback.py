"""Families with windows, compressors or an indexer match transformers at every edge of what they keep of the past."""

import pytest

from core import Engine
from core.testing.models import assert_matches, greedy, random_prompt, ranks, write_checkpoint
from tests.engine.test_recurrent_state import NGRAM, script_drafts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_probes")]

FLAGS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "swa_full_tokens_ratio": 1, "page_size": 4}
FLAGS |= {"max_total_tokens": 176, "context_length": 128, "max_running_requests": 4, "chunked_prefill_size": 16}
TEXT = random_prompt(60)


@pytest.fixture(
    scope="module",
    params=["gpt-oss", "gemma4", "gemma4-moe", "gemma4-small", "muse-glimmer", "deepseek-v4", "minimax-m3"],
)
def model(request, tiny, tmp_path_factory):
    match request.param:
        case "deepseek-v4":
            config = pytest.importorskip("core_deepseek_v4.tiny").TINY
        case "minimax-m3":
            config = pytest.importorskip("core_minimax_m3.description").FAMILY.tiny_configs["minimax-m3"]
        case family:
            return tiny(family)
    return (folder := tmp_path_factory.mktemp(request.param)), write_checkpoint(folder, config)


def check(oracle, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, prompt, output)
    return outputs


def test_cold_and_warm_one_token_either_side_of_a_chunk(model):
    engine, lengths = Engine(model[0], **FLAGS), [edge + offset for edge in (16, 32) for offset in (-1, 0, 1)]
    for length in lengths:
        assert engine.flush_cache()
        branch = [*TEXT[:length], *random_prompt(3, length)]
        cold, warm = (
            check(model[1], [each], engine.generate([each], greedy(2)))[0] for each in (TEXT[:length], branch)
        )
        page = engine.plan.kv.page_size
        assert (cold.cached_tokens, warm.cached_tokens) == (0, length // page * page)


def test_every_accepted_count_at_every_offset_and_then_a_hit_on_the_reply(model, monkeypatch):
    (plain,) = check(model[1], [TEXT[:29]], Engine(model[0], **FLAGS).generate([TEXT[:29]], greedy(24)))
    engine, text = Engine(model[0], **FLAGS, **NGRAM), TEXT[:29] + plain.token_ids
    for right in range(4):
        script_drafts(engine, monkeypatch, text, right)
        for length in range(29, 30 + right):
            assert engine.flush_cache()
            (output,) = check(model[1], [text[:length]], engine.generate([text[:length]], greedy(13)))
            assert output.decode_steps == 12 // (right + 1)
            (turn,) = check(model[1], [text[:41]], engine.generate([text[:41]], greedy(1)))
            assert turn.cached_tokens >= 32


def test_two_ranks_preempt_and_reuse_their_pages_under_speculation(model):
    prompts = [random_prompt(length) for length in (38, 39, 37, 36, 1, 2)]
    outputs = ranks.generate(ranks.plan_for(model[0], tp_size=2, **FLAGS, **NGRAM), prompts, greedy(32))
    assert any(each.preemptions for each in check(model[1], prompts, outputs))
