"""Requests with images and audio, against transformers' processor and model."""

import shutil
from importlib.util import find_spec
from statistics import median

import msgspec
import pytest
import torch

from core import Engine
from core.chat.conversation import Conversation
from core.errors import CheckpointError, RefusedError, RequestError
from core.planning.inputs.machine import host
from core.testing.models import FAMILIES, assert_matches, greedy, ranks, read_tensors, write_tensors
from core.testing.models.checkpoints import without_timm
from core.testing.models.media import picture, sound, user_message
from core.text.frontend import Frontend, TextSettings
from tests.support.media import Multimodal

FLAGS = {"dtype": "float32", "enable_multimodal": True, "page_size": 4, "swa_full_tokens_ratio": 1}
FLAGS |= {"max_running_requests": 4, "max_total_tokens": 512}
needs_soundfile = pytest.mark.skipif(not find_spec("soundfile"), reason="soundfile is not installed")
each_medium = pytest.mark.parametrize("make", [picture, pytest.param(sound, marks=needs_soundfile)])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return Multimodal(tmp_path_factory.mktemp("multimodal"))


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def stand_in(monkeypatch):
    """`PatchTower` replaces the vision encoder, in the engine and in the reference. The audio encoder is real."""
    installed = host._installed_versions
    monkeypatch.setattr(host, "_installed_versions", lambda names: installed(names) | {"timm": host.Version("1")})
    with without_timm():
        yield


def check(engine, made, messages, tokens=3, tolerance=1e-3, **params):
    outputs = engine.generate([[user_message(*parts)] for parts in messages], greedy(tokens, **params))
    for parts, output in zip(messages, outputs, strict=True):
        prompt, media = made.processed(*parts)
        assert output.prompt_tokens == len(prompt)
        assert_matches(made.model, prompt, output, tolerance, **media)
    return outputs


@needs_soundfile
def test_images_and_audio_under_chunked_prefill_beside_decoding_requests(made, stand_in):
    engine = Engine(made.folder, **FLAGS, chunked_prefill_size=11)
    # Equally long, since transformers would pad one clip to the other's length, which changes its last embedding.
    mixed = [picture(0), " and ", sound(0, 1.9), sound(1, 1.9), picture(1, (900, 1000)), "Well?"]
    check(
        engine,
        made,
        [["Only text"], ["Look: ", picture(2)], [sound(2, 0.04), "Hear"], mixed],
        6,
        prompt_logprobs_from=0,
    )


@each_medium
def test_the_prefix_cache_tells_content_apart(make, made, stand_in):
    engine = Engine(made.folder, **FLAGS)
    outputs = [check(engine, made, [["A", make(seed), text]])[0] for seed, text in [(0, "x"), (1, "x"), (0, "y")]]
    # The placeholders begin at position 10, and are followed by three more tokens that do not differ.
    assert [output.cached_tokens for output in outputs] == [0, 8, 28 if make is picture else 24]


@each_medium
def test_media_requests_match_after_preemption(make, made, stand_in):
    engine = Engine(made.folder, **FLAGS | {"max_total_tokens": 80}, disable_radix_cache=True)
    assert any(output.preemptions for output in check(engine, made, [[make(0)], [make(1)]], tokens=12))


@needs_soundfile
@pytest.mark.parametrize("layout", [{"tp_size": 2}, pytest.param({"pp_size": 2}, marks=pytest.mark.slow)], ids=str)
def test_media_requests_match_on_two_ranks(layout, made, stand_in):
    parts, plan = [picture(0), sound(0)], ranks.plan_for(made.folder, **FLAGS, **layout, chunked_prefill_size=16)
    conversation = msgspec.convert({"messages": [user_message(*parts)]}, Conversation)
    encoded, _ = Frontend(plan, TextSettings()).chat(conversation)
    (output,) = ranks.generate(plan, [encoded], greedy(3))
    prompt, inputs = made.processed(*parts)
    assert_matches(made.model, prompt, output, **inputs)


@needs_soundfile
def test_media_requests_in_bfloat16(made, stand_in):
    parts, engine = [picture(0), sound(0)], Engine(made.folder, **FLAGS | {"dtype": "bfloat16"})
    (output,) = engine.generate([[user_message(*parts)]], greedy(1, prompt_logprobs_from=0))
    prompt, inputs = made.processed(*parts)
    expected = made.model(torch.tensor([prompt]), **inputs).logits[0].log_softmax(-1)
    gaps = [abs(row[e.token].item() - e.value) for row, e in zip(expected, output.prompt_logprobs[1:], strict=False)]
    assert median(gaps) < 0.05


def test_towers_are_in_the_plans_memory_and_text_needs_none(made, stand_in):
    plain, whole = Engine(made.folder, **FLAGS | {"enable_multimodal": False}), Engine(made.folder, **FLAGS)
    loaded = [name.replace("image", "vision") for name in (tower.kind for tower in whole.plan.towers)]
    sizes = [each.nbytes for name in loaded for each in getattr(made.model.model, f"{name}_tower").parameters()]
    assert whole.plan.memory.weights - plain.plan.memory.weights == sum(sizes) > 0
    with pytest.raises(RequestError, match="--enable-multimodal"):
        plain.generate([[user_message(picture(0))]])


def test_a_tower_that_the_files_lack_is_named(made, stand_in, tmp_path):
    shutil.copytree(made.folder, tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(tmp_path)
    write_tensors(tmp_path, {name: each for name, each in tensors.items() if not name.endswith("patches.bias")})
    with pytest.raises(CheckpointError, match=r"lack model.vision_tower.patches.bias"):
        Engine(tmp_path, **FLAGS)
    write_tensors(tmp_path, {name: each for name, each in tensors.items() if "_tower" not in name})
    with pytest.raises(RefusedError, match=r"(?s)no image input.*drop --enable-multimodal"):
        Engine(tmp_path, **FLAGS)


def test_a_placeholder_in_the_text_is_refused_beside_an_image(made, stand_in):
    with pytest.raises(RequestError, match="2 image placeholders for 1 attachments"):
        Engine(made.folder, **FLAGS).generate([[user_message("[image]", picture(0))]])


@pytest.mark.gpu
def test_an_image_through_a_narrow_mobilenet(tmp_path):
    vision = {"vocab_offset": 230, "vocab_size": 10, "model_args": {"channel_multiplier": 0.125}}
    text = FAMILIES["gemma3n"] | {"max_position_embeddings": 512}
    changes = {"vision_config": vision, "vision_soft_tokens_per_image": 256, "text_config": text}
    made = Multimodal(tmp_path, with_timm=True, **changes)
    engine = Engine(tmp_path, **FLAGS, chunked_prefill_size=128)
    check(engine, made, [[picture(0)]], tolerance=5e-3, prompt_logprobs_from=0)
