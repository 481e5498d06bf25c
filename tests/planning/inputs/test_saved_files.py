"""`core plan` refuses the files that `core serve` would, and names the ones that will not be loaded."""

import json

import pytest

from core.errors import CheckpointError
from core.text.tokenizer import Tokenizer
from tests.planning.inputs.test_checkpoints import small_tensors, with_weights
from tests.planning.support import DEEPSEEK, DENSE, SMALL, write_tokenizer

OWN_CODE = json.dumps({"auto_map": {"AutoTokenizer": ["custom.Words", None]}, "tokenizer_class": "Words"})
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
    assert "only a LoRA adapter; merge it" in h100(write(folder, {"config.json": None})).refusal


def test_skipped_tensors_are_named(h100, model):
    report = h100(with_weights(model(SMALL), small_tensors() | {"v_head.weight": ("BF16", [1, 64])}))
    assert report.status == 0 and "are skipped: v_head.weight" in report.notes


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"tokenizer.json": None}, "has no tokenizer"),
        ({"tokenizer.json": '{"model": {"vocab": {'}, "tokenizer.json is not a valid tokenizer"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"tokenizer_config.json": "{,}"}, "tokenizer_config.json is not valid JSON"),
        ({"special_tokens_map.json": ""}, "special_tokens_map.json is not valid JSON"),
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
