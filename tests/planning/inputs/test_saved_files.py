"""`core plan` refuses the files that `core serve` would, and names the ones that will not be loaded."""

import json

import pytest
from safetensors import SafetensorError, safe_open

from core.errors import CheckpointError
from core.planning.inputs.model.architectures import recover_architecture
from core.text.tokenizer import Tokenizer
from tests.planning.inputs.test_checkpoints import small_tensors, with_weights
from tests.planning.support import DEEPSEEK, DENSE, SMALL, write_tokenizer

OWN_CODE = json.dumps({"auto_map": {"AutoTokenizer": ["custom.Words", None]}, "tokenizer_class": "Words"})
GENERIC = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
UNKNOWN_MERGE = json.dumps({"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}})
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_WEIGHTS}},
}


@pytest.fixture
def h100(install, plan):
    install()
    return lambda folder, *flags: plan(folder, "--gpu h100", *flags)


@pytest.fixture
def folder(model):
    return with_weights(model(SMALL), small_tensors())


def write(folder, files):
    for name, content in files.items():
        (folder / name).unlink() if content is None else (folder / name).write_text(content, "latin-1")
    return folder


def rotating(*locations):
    scheme = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": each} for each in locations]}
    return {"transform_config": {"config_groups": {"v": scheme}}}


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "model-q4.gguf"])
def test_weights_of_another_kind_are_refused_unless_they_are_not_needed(h100, model, name):
    folder = write(model(SMALL), {name: ""})
    assert f"weights ({name}); core loads safetensors" in h100(folder).refusal
    assert h100(folder, "--load-format dummy").status == 0
    assert h100(with_weights(folder, small_tensors())).status == 0


def test_a_folder_with_only_configs_plans_with_notes(h100, model):
    report = h100(write(model(SMALL), {"tokenizer_config.json": OWN_CODE, "training_args.bin": ""}))
    assert report.status == 0 and "no weight files" in report.notes and "no tokenizer files" in report.notes


@pytest.mark.parametrize("index", ['{"weight_map": {"lm_head.weight": "gone.safetensors"}}', "{"])
def test_a_stale_index_does_not_hide_the_single_file(h100, folder, index):
    before = h100(folder)
    assert h100(write(folder, {"model.safetensors.index.json": index})) == before


def test_an_adapter_is_named_with_or_without_its_base(h100, folder):
    write(folder, {"adapter_config.json": "{}", "adapter_model.safetensors": ""})
    assert "LoRA adapter in the model's folder (adapter_config.json) is NOT applied" in h100(folder).notes
    assert "only a LoRA adapter; serve its base" in h100(write(folder, {"config.json": None})).refusal


@pytest.mark.parametrize("name", ["v_head.weight", "model.mm_projector.0.weight"])
def test_skipped_tensors_are_named(h100, model, name):
    report = h100(with_weights(model(SMALL), small_tensors() | {name: ("BF16", [1, 64])}))
    assert report.status == 0 and f"are skipped: {name}" in report.notes


def test_an_unknown_tensor_of_a_known_module_is_not_skipped(h100, model):
    tensors = small_tensors() | {"model.norm.bias": ("BF16", [64])}
    assert "does not describe: model.norm.bias" in h100(with_weights(model(SMALL), tensors)).refusal


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: content + b"\n", "its header accounts for"),
        (lambda content: content.replace(b'"BF16"', b' "F32"', 1), "data_offsets of"),
        (lambda content: content.replace(b'offsets": [0,', b'offsets": [2,'), "data_offsets of"),
    ],
    ids=["trailing bytes", "wrong size", "gap"],
)
def test_a_file_that_safetensors_would_not_open_is_refused(h100, folder, damage, complaint):
    safe_open(path := folder / "model.safetensors", "np")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SafetensorError):
        safe_open(path, "np")
    assert complaint in h100(folder).refusal


def test_a_weight_file_without_tensors_is_not_taken_for_a_folder_of_configs(h100, model):
    assert "model.safetensors holds no tensors" in h100(with_weights(model(SMALL), {})).refusal


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["Qwen3ForSequenceClassification"]},
        {"architectures": ["TunedQwen3ForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Tuned"}},
        {"architectures": ["TunedQwen3ForCausalLM"], "model_type": "tuned"},
    ],
)
def test_a_class_that_may_compute_something_else_is_not_read_as_a_served_one(changes):
    assert recover_architecture({"model_type": "qwen3"} | changes, ["Qwen3ForCausalLM"]) is None


def test_an_architecture_that_was_recovered_is_named(h100, model):
    report = h100(model(DENSE | {"architectures": ["FSDPQwen3ForCausalLM"]}))
    assert report.status == 0 and '["FSDPQwen3ForCausalLM"], and is read as Qwen3ForCausalLM' in report.notes


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"tokenizer.json": None}, "has no tokenizer"),
        ({"tokenizer.json": '{"model": {"vocab": {'}, "tokenizer.json is not a valid tokenizer"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"tokenizer_config.json": "{,}"}, "tokenizer_config.json is not valid JSON"),
        ({"special_tokens_map.json": ""}, "special_tokens_map.json is not valid JSON"),
        ({"tokenizer.json": UNKNOWN_MERGE}, "`b` out of vocabulary"),
        ({"tokenizer_config.json": '{"eos_token": 2}'}, "tokenizer_config.json: eos_token is 2"),
        ({"tokenizer_config.json": '{"pad_token": {"content": "a"}}'}, "pad_token is .* `__type`"),
        ({"tokenizer_config.json": '{"additional_special_tokens": "a"}'}, "additional_special_tokens is"),
        ({"tokenizer_config.json": '{"chat_template": ["a"]}'}, "chat_template is"),
        ({"special_tokens_map.json": '{"eos_token": ["a"]}'}, "special_tokens_map.json: eos_token is"),
        ({"added_tokens.json": '{"<pad>": "1"}'}, "not a token id"),
        ({"tokenizer.json": None, "vocab.json": '{"a": 0}', "merges.txt": "a b"}, "`b` out of vocabulary"),
        ({"tokenizer.json": None, "vocab.json": "{}", "tokenizer_config.json": GENERIC}, "how to split text"),
        ({"chat_template.jinja": "caf\xe9 {{ x }}"}, "chat_template.jinja is not UTF-8"),
        ({"tokenizer.json": None, "tokenizer.model": "text"}, "tokenizer.model is not a SentencePiece model"),
        ({"tokenizer.json": None, "vocab.json": "{}"}, "merges.txt"),
        ({"tokenizer.json": None, "vocab.json": "{}", "tokenizer_config.json": OWN_CODE}, "never run"),
        ({"tokenizer.json": None, "tiktoken.model": "", "tokenizer_config.json": OWN_CODE}, "never run"),
    ],
)
def test_an_unloadable_tokenizer_is_refused_in_the_servers_words(h100, folder, files, complaint):
    report = h100(write(folder, files))
    with pytest.raises(CheckpointError, match=complaint) as error:
        Tokenizer(str(folder))
    assert (report.refusal, report.fixes) == (str(error.value), ["add --skip-tokenizer-init"])


def test_a_tokenizer_from_a_later_library_is_refused_unless_another_is_named(h100, folder, model):
    write_tokenizer(folder, normalizer={"type": "NotInventedYet"})
    assert "tokenizer.json is not a valid tokenizer" in h100(folder).refusal
    write_tokenizer(other := model({}))
    assert h100(folder, "--tokenizer-path", other).status == 0
    assert "was not checked" in h100(folder, "--tokenizer-path", other / "absent").notes


@pytest.mark.parametrize(
    ("content", "complaint", "fixes"),
    [
        ("{", "generation_config.json is not valid JSON", []),
        ('{"eos_token_id": "</s>"}', "eos_token_id is invalid", []),
        ('{"top_p": 7}', "top_p", ["use --sampling-defaults openai"]),
    ],
)
def test_a_bad_generation_config_is_refused(h100, folder, content, complaint, fixes):
    report = h100(write(folder, {"generation_config.json": content}))
    assert complaint in report.refusal and report.fixes == fixes


def test_a_chat_template_file_must_compile(h100, folder):
    valid = "{% for m in messages %}{%- generation -%}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    write(folder, {"valid.jinja": valid, "invalid.jinja": "\n{% for m in messages %}"})
    assert h100(folder, "--chat-template", folder / "valid.jinja").status == 0
    assert "does not work: line 2" in h100(folder, "--chat-template", folder / "invalid.jinja").refusal


@pytest.mark.parametrize(
    ("quantization", "complaint"),
    [
        (COMPRESSED | rotating("weight_input", "input"), "transform_config"),
        ({"quant_method": "compressed-tensors"} | rotating("q_attn"), "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_compressed_tensors_features_that_change_the_output_are_refused(h100, model, quantization, complaint):
    assert complaint in h100(model(DENSE | {"quantization_config": quantization})).refusal


@pytest.mark.parametrize("more", [{"transform_config": {}, "sparsity_config": {}}, rotating("weight_input")])
def test_a_transform_that_is_already_in_the_weights_is_served(h100, model, more):
    assert h100(model(DENSE | {"quantization_config": COMPRESSED | more})).status == 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["UnheardOfForCausalLM"]}, "UnheardOfForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "no installed weight format"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "no installed weight format"),
    ],
)
@pytest.mark.parametrize("files", [{}, {"pytorch_model.bin": ""}])
def test_an_unknown_architecture_or_format_comes_first_and_has_no_size(h100, model, changes, complaint, files):
    folder = write(model(DEEPSEEK | {"num_hidden_layers": 61} | changes), files)
    first, parser = h100(folder, "--tool-call-parser unheard-of").refusal.splitlines()
    assert complaint in first and "--tool-call-parser" in parser
