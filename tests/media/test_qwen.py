"""Images for Qwen3-VL and Qwen3.5, against transformers' model and its PIL image processor."""

import json
import shutil
from functools import cache
from statistics import median

import pytest
import torch
import transformers
from PIL import Image

from core import Engine, embedded
from core.engine.worker.startup.build import build
from core.errors import RefusedError, RequestError
from core.models.qwen3_vl.processor import Resizer
from core.models.qwen3_vl.tiny import PREPROCESSOR
from core.models.qwen3_vl.tower import unpack
from core.planning.explain.planner import run_planner
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.drafts import CHAIN, TREE
from core.testing.models import greedy, ranks, read_tensors, write_checkpoint, write_tensors
from core.testing.models.families import FAMILIES
from core.testing.models.media import image_file, inline, picture, user_message
from tests.support.hybrid_mtp import write_pair
from tests.support.qwen_vision import QwenVision, write_preprocessor
from tests.support.server import Server, error_of
from tests.support.stacks import as_on_a_gpu
from tests.support.training import trained

FLAGS = {"dtype": "float32", "enable_multimodal": True, "page_size": 4, "max_running_requests": 4}
FLAGS |= {"max_total_tokens": 512}
DENSE = ["qwen3-vl", "qwen3.5-with-tower"]
MOE = ["qwen3-vl-moe", "qwen3.5-moe-with-tower"]
WIDE, TALL, TINY, LARGE = picture(0, (50, 22)), picture(1, (17, 41)), picture(2, (3, 2)), picture(3, (150, 111))
SEVERAL = ["12", WIDE, TALL, "345", TINY, "6"]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    @cache
    def make(family):
        folder, model = tiny(family)
        return QwenVision(shutil.copytree(folder, tmp_path_factory.mktemp("vision") / family), model)

    return make


@pytest.fixture
def own(made, tmp_path):
    """A Qwen3-VL whose files a test may change."""
    return QwenVision(shutil.copytree(made("qwen3-vl").folder, tmp_path / "own"), made("qwen3-vl").model)


def check(engine, vision, messages, tokens=4, **params):
    outputs = engine.generate([[user_message(*parts)] for parts in messages], greedy(tokens, **params))
    for parts, output in zip(messages, outputs, strict=True):
        vision.assert_matches(parts, output)
    return outputs


def check_on_ranks(vision, messages, tokens=4, **flags):
    plan = ranks.plan_for(vision.folder, **FLAGS | flags)
    outputs = ranks.generate(plan, [vision.encode(plan, *parts) for parts in messages], greedy(tokens))
    for parts, output in zip(messages, outputs, strict=True):
        vision.assert_matches(parts, output)
    return outputs


@pytest.mark.parametrize("family", [*DENSE, *MOE])
def test_images_of_any_size_under_chunked_prefill_beside_decoding_requests(family, made):
    engine = Engine(made(family).folder, **FLAGS, chunked_prefill_size=11)
    check(engine, made(family), [["123"], [WIDE], SEVERAL, [LARGE, "12345678" * 3]], 9, prompt_logprobs_from=0)
    check(engine, made(family), [["123"]] * 4)  # Every request index loses the offset that an image gave it.


@pytest.mark.parametrize("family", DENSE)
def test_prefix_hits_inside_and_after_an_image_tell_images_apart(family, made):
    engine, lead = Engine(made(family).folder, **FLAGS, mamba_track_interval=64), "1" * 50
    flat, upright = (Image.new("RGB", size, "teal") for size in [(48, 32), (32, 48)])
    messages = [[lead, flat, "2" * 60], [lead, flat, "3"], [lead, flat, "2" * 59 + "3"], [lead, upright, "3"]]
    messages += [[lead, picture(0, (48, 32)), "3"]]
    hits = [check(engine, made(family), [parts])[0].cached_tokens for parts in messages]
    # The image's tokens are at 51 to 74. A recurrent state has snapshots only at multiples of 64.
    assert hits == ([0, 64, 128, 0, 0] if engine.plan.kv.state else [0, 76, 132, 48, 48])


@pytest.mark.parametrize("family", DENSE)
def test_images_match_after_preemption(family, made):
    engine = Engine(made(family).folder, **FLAGS | {"max_total_tokens": 60}, disable_radix_cache=True)
    assert any(output.preemptions for output in check(engine, made(family), [[WIDE, "1"], ["2", TALL]], tokens=20))


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3-vl", {}), ("qwen3.5-with-tower", {}), ("qwen3-vl-moe", {"dp_size": 2, "enable_dp_attention": True})],
)
def test_images_match_on_two_ranks(family, flags, made):
    check_on_ranks(made(family), [SEVERAL, ["12"]], tp_size=2, chunked_prefill_size=16, **flags)


def test_deepstack_stays_in_the_first_pipeline_stage_and_the_next_still_gets_mrope(made):
    check_on_ranks(made("qwen3-vl"), [SEVERAL, ["12"]], pp_size=2, chunked_prefill_size=16)
    with pytest.raises(AssertionError, match=r"tower's\s+features"):
        ranks.plan_for(made("qwen3-vl").folder, pp_size=3, enable_multimodal=True)


@pytest.mark.parametrize(
    ("shape", "layers"),
    [(CHAIN, ["linear_attention", "full_attention"]), (TREE, ["full_attention"] * 2)],
    ids=["chain", "tree"],
)
def test_draft_tokens_are_verified_at_their_positions_after_an_image(shape, layers, tmp_path, monkeypatch):
    config = FAMILIES[family := "qwen3.5-with-tower"]
    monkeypatch.setitem(FAMILIES, family, config | {"text_config": config["text_config"] | {"layer_types": layers}})
    pair = write_pair(tmp_path, family)
    outputs = check_on_ranks(
        QwenVision(tmp_path, pair.target), [SEVERAL, [WIDE], [TALL], ["12"]], 24, **pair.flags, **shape
    )
    assert any(output.accepted_draft_tokens for output in outputs[:3])


@pytest.mark.slow
@pytest.mark.usefixtures("quick_probes")
def test_triton_kernels_with_overlap_and_speculation_match(made, monkeypatch):
    monkeypatch.setattr(embedded, "build", lambda plan: build(as_on_a_gpu(plan)))
    flags = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 2, "chunked_prefill_size": 12}
    check(Engine(made("qwen3-vl").folder, **FLAGS, **flags), made("qwen3-vl"), [["1", TALL, "2"]], 3)


@pytest.mark.parametrize("family", DENSE)
def test_images_in_bfloat16(family, made):
    engine = Engine(made(family).folder, **FLAGS | {"dtype": "bfloat16"})
    (output,) = engine.generate([[user_message(*SEVERAL)]], greedy(9, prompt_logprobs_from=0))
    prompt, model = made(family).oracle(*SEVERAL)
    expected = model(torch.tensor([prompt + output.token_ids])).logits[0].log_softmax(-1)
    entries = output.prompt_logprobs[1:] + output.logprobs
    assert median(abs(row[e.token].item() - e.value) for row, e in zip(expected, entries, strict=False)) < 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"min_pixels": 1000, "max_pixels": 2000, "resample": 2, "do_normalize": False},
        {"size": None, "image_mean": None, "image_std": None, "max_pixels": 4000},
        {"do_rescale": False, "image_mean": 120, "image_std": 70},
    ],
)
def test_the_checkpoints_own_preprocessor_config_is_followed(settings, own):
    write_preprocessor(own.folder, {k: v for k, v in (PREPROCESSOR | settings).items() if v is not None})
    check_on_ranks(own, [[TINY, LARGE]], 1)


def test_an_image_processor_that_is_nested_in_processor_config_wins(own):
    nested = PREPROCESSOR | {"size": {"shortest_edge": 64, "longest_edge": 640}}
    (own.folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    assert ranks.plan_for(own.folder, **FLAGS).towers[0].tokens == 10
    check_on_ranks(own, [[LARGE]], 1)


def test_mm_process_config_bounds_images_and_notes_what_it_cannot_do(own):
    limits = {"min_pixels": 600, "max_pixels": 1280}
    flagged = ranks.plan_for(own.folder, **FLAGS, mm_process_config={"image": limits})
    write_preprocessor(own.folder, PREPROCESSOR | limits)
    assert flagged.towers == ranks.plan_for(own.folder, **FLAGS).towers and flagged.towers[0].tokens == 20
    for flags, note in [({}, "--mm-process-config has no effect"), (FLAGS, "only image.min_pixels")]:
        given = {"model_path": str(own.folder), "device": "cpu", "mm_process_config": {"video": {"fps": 3}}}
        assert note in " ".join(run_planner(make_settings(given | flags, {}), discover(), to_serve=True).notes)


def test_a_checkpoint_with_no_preprocessor_config_gets_the_published_one(own):
    (own.folder / "preprocessor_config.json").unlink()
    assert ranks.plan_for(own.folder, **FLAGS).towers[0].tokens == 2**24 // 64
    (tower,) = ranks.plan_for(own.folder, **FLAGS, mm_process_config={"image": {"max_pixels": 2**20}}).towers
    _, images = unpack(tower)
    assert (images.min_pixels, images.max_pixels, images.mean, images.std) == (2**16, 2**20, (0.5,) * 3, (0.5,) * 3)


def test_every_size_gets_the_grid_that_transformers_gives_it(own):
    resizer = Resizer(ranks.plan_for(own.folder, **FLAGS).towers[0])
    theirs = transformers.AutoImageProcessor.from_pretrained(own.folder, backend="pil")
    for width in (1, 3, 4, 12, 20, 79, 80, 84, 85, 199, 200):
        for height in (*range(1, 100), 200):
            assert resizer.count_tokens(width, height) * 4 == theirs.get_number_of_image_patches(height, width, {})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"patch_size": 14}, "preprocessor_config.json: patch_size is 14, but the vision tower's is 4"),
        ({"image_std": [1, 0, 1]}, "preprocessor_config.json: image_std is"),
        ({"image_mean": [0, 1]}, "image_mean has 2 entries for 3 channels"),
        ({"do_resize": False}, "do_resize is false"),
        ({"min_pixels": 9000}, "at least 9000 pixels and at most 6400"),
    ],
)
def test_a_bad_preprocessor_config_refuses_only_images(settings, complaint, own):
    write_preprocessor(own.folder, PREPROCESSOR | settings)
    with pytest.raises(RefusedError) as refused:
        Engine(own.folder, **FLAGS)
    assert complaint in (said := " ".join(str(refused.value).split())) and "drop --enable-multimodal" in said
    assert not ranks.plan_for(own.folder).towers


def test_the_towers_tensors_are_checked_during_planning(own):
    tensors, name = read_tensors(own.folder), "model.visual.blocks.0.attn.proj.weight"
    for changed, complaint in [
        ({key: each for key, each in tensors.items() if key != name}, "lack"),
        (tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, "must not quantize"),
        (tensors | {name: tensors[name].view(16, -1)}, "disagree with the config on the shape of"),
    ]:
        write_tensors(own.folder, changed)
        with pytest.raises(AssertionError) as refused:
            ranks.plan_for(own.folder, **FLAGS)
        assert f"{complaint} {name}" in " ".join(str(refused.value).split())


def test_the_plan_counts_the_towers_weights_and_its_largest_image(own):
    plain, whole = (ranks.plan_for(own.folder, **FLAGS | {"enable_multimodal": on}) for on in (False, True))
    assert whole.memory.weights - plain.memory.weights == sum(p.nbytes for p in own.model.model.visual.parameters())
    write_preprocessor(own.folder, PREPROCESSOR | {"max_pixels": 3200})
    half = ranks.plan_for(own.folder, **FLAGS)
    assert whole.memory.reserve - plain.memory.reserve == 2 * (half.memory.reserve - plain.memory.reserve) > 0
    assert whole.mrope and not plain.mrope


def test_limits_hold_before_any_image_is_decoded(own, monkeypatch):
    engine = Engine(own.folder, **FLAGS, context_length=200)
    messages = [user_message(LARGE, LARGE, LARGE), user_message(TINY, picture(0, (201, 1)))]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("an image was decoded"))
    for message, complaint in zip(
        messages,
        [
            "length is 200 tokens, but the attachments take 264",
            r"attachment 2 \(image\): it is 201 x 1.*aspect ratio is 200",
        ],
        strict=True,
    ):
        with pytest.raises(RequestError, match=complaint):
            engine.generate([[message]])


@pytest.mark.parametrize("width", [32, 64, 48], ids=["square gate_up", "square down", "neither"])
def test_experts_that_are_stored_transposed_as_published(width, tmp_path):
    text = FAMILIES["qwen3-vl-moe"]["text_config"] | {"moe_intermediate_size": width}
    model = write_checkpoint(tmp_path, "qwen3-vl-moe", text_config=text)
    tensors = {name: (t.mT if ".experts." in name else t).contiguous() for name, t in model.state_dict().items()}
    write_tensors(tmp_path, tensors)
    check_on_ranks(QwenVision(tmp_path, model), [[TINY]], 2, tp_size=2)


def test_the_latest_image_is_encoded_again_after_a_weight_update(own):
    engine = Engine(own.folder, device="cpu", **FLAGS)
    check(engine, own, [["1", TALL]], 1)
    own.model = trained(own.model)
    engine.update_weights(own.model.state_dict())
    check(engine, own, [["1", TALL]], 1)


def test_yarn_applies_to_an_images_positions_too(tmp_path):
    text = FAMILIES["qwen3-vl"]["text_config"]
    yarn = text["rope_scaling"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    model = write_checkpoint(tmp_path, "qwen3-vl", text_config=text | {"rope_scaling": yarn})
    check_on_ranks(QwenVision(tmp_path, model), [SEVERAL])


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", [{}, {"speculative_algorithm": "NGRAM"}], ids=["decode", "verify"])
@pytest.mark.parametrize("family", DENSE)
def test_requests_with_images_decode_in_graphs(family, speculation, made):
    flags = FLAGS | speculation | {"attention_backend": "triton", "page_size": 16, "chunked_prefill_size": 32}
    engine = Engine(made(family).folder, **flags)
    assert engine.plan.graph_batch_sizes and engine.plan.prefill_graphs
    check(engine, made(family), [["123"], SEVERAL, [WIDE, "12345678" * 8]], 9)


@pytest.mark.slow
def test_images_through_the_server(made):
    vision = made("qwen3.5-with-tower")
    prompt, model = vision.oracle(*SEVERAL)
    with Server("--model-path", vision.folder, "--enable-multimodal", "--max-total-tokens", 512) as server:
        ask = {"max_tokens": 5, "temperature": 0, "logprobs": True, "ignore_eos": True}
        reply = server.ready().post("/v1/chat/completions", messages=[user_message(*SEVERAL)], n=2, **ask)
        short, data = {"temperature": 0, "ignore_eos": True}, inline(image_file(WIDE))
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        chat = server.post("/v1/chat/completions", messages=[user_message(WIDE)], max_tokens=8, **short)
        response = server.post(
            "/v1/responses", input=[{"role": "user", "content": [part]}], max_output_tokens=8, **short
        )
        answer = server.post("/v1/messages", messages=[{"role": "user", "content": [block]}], max_tokens=8, **short)
        texts = {response["output"][0]["content"][0]["text"], answer["content"][0]["text"]}
        assert texts == {chat["choices"][0]["message"]["content"]}
        url = f"data:image/png;base64,{inline(image_file(Image.new('1', (9000, 9000))))}"
        huge = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        for message, complaint in [(huge, "67,108,864 pixels"), (user_message(*[LARGE] * 3), "take 264 tokens")]:
            refused = server.http.post("/v1/chat/completions", json=ask | {"messages": [message]})
            assert complaint in error_of(refused)["message"]
    tokens, expected = list(prompt), []
    for _ in range(5):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        expected.append(best.values.item())
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    for choice in reply["choices"]:
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(expected, abs=1e-3)
