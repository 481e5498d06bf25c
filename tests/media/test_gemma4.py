"""Images for Gemma 4, against transformers' model and its PIL image processor."""

import shutil
from functools import cache

import numpy as np
import pytest
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from core import Engine
from core.errors import RefusedError
from core.models.gemma4.processor import Resizer
from core.testing.models import generate, greedy, plan_for, random_prompt, read_tensors, write_tensors
from core.testing.models.media import MediaOracle, picture, spelled, user_message
from tests.support.stacks import as_on_a_gpu

FLAGS = {"dtype": "float32", "enable_multimodal": True, "page_size": 4, "max_running_requests": 4}
FLAGS |= {"max_total_tokens": 512, "chunked_prefill_size": 72, "swa_full_tokens_ratio": 1}
WIDE, TALL = picture(0, (50, 22)), picture(1, (17, 41))  # Each takes 60 or 65 tokens, and the window is 7.


def text(length, seed=0):
    return spelled(random_prompt(length, seed))


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    @cache
    def make(name="gemma4-moe"):
        source, model = tiny(name)
        folder = shutil.copytree(source, tmp_path_factory.mktemp("vision") / name)
        return folder, MediaOracle(folder, model, plan_for(folder, **FLAGS).towers)

    return make


@pytest.fixture(scope="module")
def engine(made):
    return Engine(made()[0], **FLAGS)


def check(engine, oracle, messages, tokens=3, **params):
    outputs = engine.generate([[user_message(*parts)] for parts in messages], greedy(tokens, **params))
    for parts, output in zip(messages, outputs, strict=True):
        oracle.assert_matches(engine.plan, parts, output)
    return outputs


@pytest.mark.parametrize("name", ["gemma4-moe", "gemma4-small"])
def test_images_in_a_batch_with_text_and_drafts(made, name):
    folder, oracle = made(name)
    engine = Engine(folder, speculative_algorithm="NGRAM", **FLAGS)
    assert engine.plan.bidirectional_images == (name == "gemma4-moe")
    check(engine, oracle, [[text(30), WIDE, TALL, text(3)], [text(9)], [TALL, text(2)]], prompt_logprobs_from=0)


@pytest.mark.parametrize("lead", [10, 11, 12, 70, 71])
def test_a_chunks_budget_may_end_on_either_side_of_an_images_edges(made, engine, lead):
    check(engine, made()[1], [[text(lead), WIDE, text(2)]], prompt_logprobs_from=0)


def test_a_prefix_hit_may_end_inside_an_image(made, engine):
    parts = [text(5, seed=1), TALL, text(4)]
    (cold,) = check(engine, made()[1], [parts])
    (warm,) = check(engine, made()[1], [parts], prompt_logprobs_from=30)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 28)


def test_images_wait_for_sliding_window_pages_and_survive_preemption(made):
    folder, oracle = made()
    engine = Engine(folder, **FLAGS | {"max_total_tokens": 168, "swa_full_tokens_ratio": 0.1})
    outputs = check(engine, oracle, [[text(3, seed), WIDE, text(2)] for seed in range(3)], tokens=24)
    assert sum(output.preemptions for output in outputs) > 0


def test_images_are_resized_as_transformers_does(made):
    folder, _ = made()
    resizer = Resizer(*plan_for(folder, **FLAGS).towers)
    for width, height in [(1, 1), (1, 900), (900, 1), (71, 1), (70, 1), (140, 2), (10, 7), (640, 480), (4001, 57)]:
        rows, columns = get_aspect_ratio_preserving_size(height, width, 2, 70 * 9, 3)
        assert resizer(picture(0, (width, height))).data.shape == (rows, columns, 3)
        assert resizer.count_tokens(width, height) == rows * columns // 36
    theirs = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)([WIDE])["pixel_values"][0]
    np.testing.assert_allclose(resizer(WIDE).data[:2, :2].flatten() / 255, theirs[0], atol=1e-6)


def test_max_pixels_sets_the_tokens_of_an_image(made):
    plan = plan_for(made()[0], **FLAGS, mm_process_config={"image": {"max_pixels": 20 * 36}})
    assert Resizer(*plan.towers).count_tokens(500, 400) == 20


def test_a_chunk_that_cannot_hold_an_image_is_refused_with_a_fix(made):
    with pytest.raises(RefusedError, match=r"(?s)must hold an image's 70.*--chunked-prefill-size 70"):
        Engine(made()[0], **FLAGS | {"chunked_prefill_size": 69})


def test_a_checkpoint_without_its_tower_serves_text_only(made, tmp_path):
    folder = shutil.copytree(made()[0], tmp_path / "stripped")
    write_tensors(folder, {name: each for name, each in read_tensors(folder).items() if "vision" not in name})
    assert not plan_for(folder).towers
    with pytest.raises(RefusedError, match=r"lack\s+model\.embed_vision"):
        Engine(folder, **FLAGS)


@pytest.mark.slow
def test_triton_kernels_with_overlap_match(made, quick_probes):
    folder, oracle = made()
    plan, parts = as_on_a_gpu(plan_for(folder, **FLAGS)), [text(2), TALL, text(1)]
    oracle.assert_matches(plan, parts, *generate(plan, [oracle.prompt(plan, parts)], greedy(2)))


@pytest.mark.slow
def test_an_images_tokens_see_each_other_in_a_stage_without_the_tower(made, quick_probes):
    folder, oracle = made()
    plan, parts = (
        plan_for(folder, **FLAGS, pp_size=plan_for(folder, **FLAGS).model.num_layers),
        [text(2), TALL, text(1)],
    )
    oracle.assert_matches(plan, parts, *generate(plan, [oracle.prompt(plan, parts)], greedy(2)))
