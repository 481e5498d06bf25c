"""The draft is negotiated as a model of its own."""

import pickle
import zipfile

import pytest
import torch

import core_spec_eagle
from core.testing import drafts
from core.testing.models import edit_config
from tests.planning.support import DEEPSEEK, DENSE, FP8, NVFP4, attention, attention_offer, plugin

WITH_MTP = DEEPSEEK | {"num_nextn_predict_layers": 1}
EAGLE = DENSE | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
EAGLE3 = EAGLE | {"draft_vocab_size": 32000}
GIVE_UP = "drop --speculative-algorithm"


@pytest.fixture
def nvfp4_with_bf16_mtp(model):
    exported = NVFP4 | {"exclude_modules": ["lm_head", "model.layers.6*"]}
    return model(WITH_MTP, exported), "--gpu b200 --speculative-algorithm EAGLE"


def experts(report):
    rows = [each for each in report.json["bindings"] if each["kind"] == "moe"]
    return {each["role"]: (each["weight_format"], each["backend"], each["layers"]) for each in rows}


def test_target_and_draft_each_get_their_own_moe_runner(plan, nvfp4_with_bf16_mtp):
    report = plan(*nvfp4_with_bf16_mtp, "--speculative-moe-runner-backend triton")
    assert experts(report) == {
        "target": ("nvfp4", "flashinfer_trtllm", [3, 4, 5]),
        "draft": ("unquantized", "triton", [6]),
    }
    unpinned = plan(*nvfp4_with_bf16_mtp, "--exclude-backend moe:flashinfer_trtllm --assume flashinfer-jit-cache==1")
    assert [backend for _, backend, _ in experts(unpinned).values()] == ["flashinfer_cutlass", "triton"]


def test_a_pin_that_the_draft_cannot_take_is_refused(plan, nvfp4_with_bf16_mtp):
    report = plan(*nvfp4_with_bf16_mtp, "--speculative-moe-runner-backend cutlass")
    assert report.refusal.startswith("draft layer 6, moe (unquantized): --speculative-moe-runner-backend pins cutlass")
    assert report.fixes == ["drop --speculative-moe-runner-backend", GIVE_UP]


def test_the_draft_follows_the_targets_pin_if_it_can_and_otherwise_says_so(plan, model):
    flags = "--gpu h200 --speculative-algorithm nextn --moe-runner-backend cutlass"
    assert plan(model(WITH_MTP | FP8), flags).backends("moe") == {"cutlass"}
    skipped = {"quantization_config": FP8["quantization_config"] | {"modules_to_not_convert": ["model.layers.6"]}}
    report = plan(model(WITH_MTP | skipped), flags)
    assert (report.backends("moe", role="target"), report.backends("moe", role="draft")) == ({"cutlass"}, {"triton"})
    assert "the draft does without --moe-runner-backend cutlass, which cannot run weight format" in report.notes


def test_the_draft_takes_memory_for_its_weights_and_its_cache(plan, model):
    folder = model(DENSE)
    alone = plan(folder, "--gpu h100").json
    both = plan(folder, "--gpu h100 --speculative-algorithm EAGLE --speculative-draft-model", model(EAGLE)).json
    assert both["kv"]["bytes_per_token"] * 36 == alone["kv"]["bytes_per_token"] * 37
    matrices = 4096 * (2 * 4096 + 2 * 4096 + 2 * 1024 + 3 * 12288)
    assert both["memory"]["weights"] - alone["memory"]["weights"] == 2 * (matrices + 2 * 4096)
    assert both["kv"]["tokens"] < alone["kv"]["tokens"]


def test_a_drafts_short_context_shrinks_the_default_and_refuses_a_longer_one(plan, model):
    draft = model(EAGLE3 | {"max_position_embeddings": 2048})
    flags = model(DENSE), "--gpu h100 --speculative-algorithm EAGLE3 --speculative-draft-model-path", draft
    assert plan(*flags).json["context_length"] == 2048
    assert "at most 2048 tokens" in plan(*flags).notes
    assert plan(*flags, "--context-length 4096").fixes == [GIVE_UP, "use --context-length 2048"]


@pytest.mark.parametrize(
    ("algorithm", "draft", "cause", "fix"),
    [
        ("EAGLE3", None, "needs an EAGLE3 draft; name a draft with", "use --speculative-algorithm NGRAM"),
        ("EAGLE", None, "needs an MTP layer or an EAGLE draft", GIVE_UP),
        ("EAGLE", EAGLE3, "is an EAGLE3 draft", "use --speculative-algorithm EAGLE3"),
        ("EAGLE3", EAGLE, "is an EAGLE draft", "use --speculative-algorithm EAGLE"),
        ("NGRAMS", None, "(did you mean NGRAM?)", GIVE_UP),
        ("EAGLE", EAGLE | {"vocab_size": 32000}, "vocab_size is 32000, but the target's is 151936", GIVE_UP),
        ("EAGLE3", EAGLE3 | {"target_hidden_size": 5120}, "this draft is for another model", GIVE_UP),
        ("EAGLE3", EAGLE3 | {"norm_before_fc": True}, "norm_before_fc is set", GIVE_UP),
        ("EAGLE3", EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [2, 40]}, "the target has 36 layers", GIVE_UP),
        ("EAGLE", DENSE, "the draft: the architecture Qwen3ForCausalLM is no draft model", GIVE_UP),
    ],
)
def test_a_draft_that_does_not_fit_is_refused_with_its_cause(plan, model, algorithm, draft, cause, fix):
    path = ["--speculative-draft-model-path", model(draft)] if draft else []
    report = plan(model(DENSE), "--gpu h100 --speculative-algorithm", algorithm, *path)
    assert cause in report.refusal
    assert fix in report.fixes


def test_a_draft_that_cannot_be_used_gives_way_to_the_targets_own_and_no_fix_keeps_unused_flags(plan, model):
    target, flags = model(WITH_MTP), "--gpu h200 --speculative-num-steps 2 --speculative-algorithm"
    draft = "--speculative-draft-model-path", model(DEEPSEEK | {"architectures": ["DeepseekV3ForCausalLMNextN"]})
    report = plan(target, flags, "NEXTN", *draft)
    assert report.fixes == ["drop --speculative-draft-model-path", GIVE_UP]
    assert report.json["fixes"][1]["args"] == ["--model-path", str(target), "--gpu", "h200"]
    assert plan(target, flags, "STANDALONE", *draft).refusal.startswith("--speculative-algorithm STANDALONE: no")
    assert "NGRAM has no draft" in plan(target, flags, "NGRAM", *draft).notes
    assert plan(target, flags, "NEXTN", draft[0], f"{target}/").json["speculation"]["draft_kind"] == "mtp"


def test_a_wide_tree_that_crowds_out_the_cache_is_shortened_or_else_fixed_by_fewer_requests(plan, model):
    tree = "--speculative-algorithm EAGLE3 --speculative-num-steps 6 --speculative-eagle-topk 10"
    adaptive = model(DENSE), tree, "--speculative-draft-model-path", model(EAGLE3)
    assert (
        not plan(*adaptive, "--gpu l40s").fixes and "--max-running-requests" not in plan(*adaptive, "--gpu h100").notes
    )
    asked = *adaptive, "--speculative-draft-length fixed"
    assert plan(*asked, "--gpu l40s").fixes[0] == "use --max-running-requests 64"
    assert "a lower --max-running-requests" in plan(*asked, "--gpu h100").notes
    assert "a lower --max-running-requests" not in plan(*asked, "--gpu h100 --max-running-requests 16").notes


def test_without_the_plugin_the_refusal_says_what_to_install(plan, model, install):
    install()
    folder = model(WITH_MTP)
    assert "install core-spec-eagle" in plan(folder, "--gpu h200 --speculative-algorithm EAGLE").refusal
    assert plan(folder, "--gpu h200 --speculative-algorithm NGRAM").backends("speculative") == {"ngram"}
    install(eagle=core_spec_eagle)
    assert plan(folder, "--gpu h200 --speculative-algorithm EAGLE").backends("speculative") == {"eagle"}


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("", (3, 1, 4)),
        ("--speculative-num-draft-tokens 6", (5, 1, 6)),
        ("--speculative-num-steps 2 --speculative-num-draft-tokens 8", (2, 1, 3)),
        ("--speculative-eagle-topk 4", (3, 4, 8)),
        ("--speculative-eagle-topk 4 --speculative-num-steps 1", (1, 4, 5)),
    ],
)
def test_sizes_that_are_left_out_follow_from_the_rest(plan, model, flags, sizes):
    chosen = plan(model(DENSE), "--gpu h100 --speculative-algorithm NGRAM", flags).json["speculation"]
    assert (chosen["steps"], chosen["top_k"], chosen["draft_tokens"]) == sizes


def test_more_draft_tokens_than_a_tree_has_are_refused(plan, model):
    flags = "--speculative-eagle-topk 2 --speculative-num-steps 2 --speculative-num-draft-tokens 8"
    report = plan(model(WITH_MTP), "--gpu h200 --speculative-algorithm EAGLE", flags)
    assert "eagle makes at most 7 draft tokens" in report.refusal
    assert report.fixes[0] == "drop --speculative-num-draft-tokens"


def test_graphs_need_backends_that_read_lengths_on_the_device(plan, model):
    flags = model(WITH_MTP), "--gpu h200 --speculative-algorithm EAGLE"
    assert plan(*flags).json["graph_batch_sizes"]
    pinned = plan(*flags, "--attention-backend flashinfer")
    assert (pinned.json["graph_batch_sizes"], pinned.backends("attention")) == ([], {"flashinfer"})
    assert "cannot capture attention:flashinfer" in pinned.notes
    assert (
        "drop --speculative-eagle-topk"
        in plan(*flags, "--attention-backend flashinfer --speculative-eagle-topk 2").fixes
    )


def test_a_backend_from_before_trees_is_not_given_one(plan, model, install):
    install(acme=plugin(attention(offers=[attention_offer()])))
    flags = model(DENSE), "--gpu h100 --speculative-algorithm NGRAM"
    assert plan(*flags).backends("attention", phase="verify") == {"acme"}
    assert plan(*flags, "--speculative-eagle-topk 2").backends("attention", phase="verify") == {"triton"}


def test_flags_without_an_algorithm_get_a_note(plan, model):
    assert "--speculative-num-steps has no effect" in plan(model(DENSE), "--gpu h100 --speculative-num-steps 5").notes


def test_an_mtp_layer_that_the_files_lack_is_no_draft(plan, tmp_path):
    drafts.ngram(tmp_path, "deepseek-v3")
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert "needs an MTP layer" in plan(tmp_path, "--device cpu --speculative-algorithm NEXTN").refusal


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickled_draft_is_checked_from_its_outline_and_never_run(plan, tmp_path):
    drafts.eagle(tmp_path)
    file = tmp_path / "draft" / "pytorch_model.bin"
    flags = tmp_path, "--device cpu --speculative-algorithm EAGLE --speculative-draft-model-path", file.parent
    tensors, whole = torch.load(file), file.read_bytes()

    torch.save({name: torch.nn.Parameter(each.half()) for name, each in tensors.items()}, file)
    assert plan(*flags).backends("speculative") == {"eagle"}
    torch.save(tensors | {"fc.weight": tensors["fc.weight"].T}, file)
    assert "the draft: the weight files disagree with the config on the shape of fc.weight" in plan(*flags).refusal
    file.write_bytes(whole[:-100])
    assert "is truncated" in plan(*flags).refusal
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("draft/data.pkl", pickle.dumps({"fc.weight": Touch(tmp_path / "ran")}))
    assert "holds something other than named tensors" in plan(*flags).refusal
    assert not (tmp_path / "ran").exists()
