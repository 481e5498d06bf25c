"""Exit statuses, the JSON and the text of `core plan`, and the text of `core plugins`."""

import re

import pytest

from core.api import Flag, KnownDefect, Library, MultipleOf
from tests.planning.support import DEEPSEEK, DENSE, FP8, SMALL, attention, attention_offer, plugin


@pytest.fixture(autouse=True)
def built_in_plugins(install):
    install()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--gpu h101", "the profiles are a100"),
        ("--gpu h100 --device cpu", "contradict"),
        ("--gpu h100 --assume triton", "DIST==VERSION"),
        ("--gpu h100 --assume triton==new", "DIST==VERSION"),
        ("--expect ''", "--expect is empty"),
        ("--diff ''", "--diff is empty"),
        ("--tuning-table ''", "--tuning-table is empty"),
        ("--tp 0", "--tp-size cannot be '0'"),
        ("--mem-fraction-static 1.5", "--mem-fraction-static cannot be '1.5'"),
        ("--chunked-prefill-size 0", "--chunked-prefill-size cannot be '0'"),
        ("--dtype int4", "--dtype cannot be 'int4': it takes auto, float32"),
        ("--json-model-override-args {", "--json-model-override-args cannot be '{'"),
        ("--model-path another", "two models are named"),
        ("another", "cannot place the argument 'another'"),
        ("--atention-backend=triton", "no flag --atention-backend (did you mean --attention-backend?)"),
    ],
)
def test_a_usage_error_exits_2_and_prints_no_report(core, model, flags, complaint):
    status, output, errors = core("plan", model(SMALL), flags, "--json")
    assert (status, output) == (2, "") and complaint in errors


def test_a_model_must_be_named(core):
    assert core("plan") == (2, "", "core: name a model, as a folder or a hub id\n")


def test_serve_does_not_take_the_flags_that_describe_another_host(core, model):
    status, _, errors = core("serve", model(SMALL), "--gpu h100 --assume triton==3.6")
    assert status == 2 and "only `core plan` takes --gpu" in errors and "takes --assume" in errors


def test_serve_refuses_with_the_report_that_plan_prints(core, model):
    arguments = model(SMALL), "--device cpu --port 0 --load-format dummy --tp 3"
    status, report, errors = core("plan", *arguments)
    assert (status, errors) == (3, "") and report.startswith("Refused: ")
    assert core("serve", *arguments) == (3, "", report)


def test_the_json_of_a_plan(plan, model):
    report = plan(model(DEEPSEEK | FP8), "--gpu b200 --kv-cache-dtype fp8_e4m3 --page-size 64").json
    assert report.items() >= {"schema": 1, "ok": True, "context_length": 163840, "problems": [], "fixes": []}.items()
    assert report["kv"].items() >= {"dtype": "fp8_e4m3", "page_size": 64}.items() and report["kv"]["tokens"] >= 163840
    keys = ("role", "kind", "phase", "layers", "backend")
    assert [tuple(each[key] for key in keys) for each in report["bindings"]] == [
        ("target", "attention", "prefill", [0, 1, 2, 3, 4, 5], "triton"),
        ("target", "attention", "decode", [0, 1, 2, 3, 4, 5], "triton"),
        ("target", "moe", None, [3, 4, 5], "triton"),
        ("target", "quant", None, [0, 1, 2, 3, 4, 5], "triton"),
        ("target", "quant", None, [], "triton"),
    ]


def test_the_json_of_a_refusal(plan, model):
    folder = model(DENSE)
    report = plan(folder, "--gpu h100 --node-rank 1").json
    assert report.pop("notes")
    assert report == {
        "schema": 1,
        "ok": False,
        "bindings": [],
        "problems": [{"message": "--node-rank is 1, but it counts from 0 and --nnodes is 1"}],
        "fixes": [
            {"summary": "drop --node-rank", "args": ["--model-path", str(folder), "--gpu", "h100"], "caveats": []}
        ],
        "warnings": [],
    }


def test_the_text_folds_like_layers_into_ranges(core, model):
    folder = model(DENSE | {"quantization_config": FP8["quantization_config"] | {"ignored_layers": ["layers.2"]}})
    status, output, errors = core("plan", folder, "--gpu b200")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert (status, errors, lines[0]) == (0, "", f"Servable: {folder} on b200 (sm100)")
    assert "target quant fp8_block 0-1, 3-35 triton core-serve fp8 torch" in lines
    assert "target quant unquantized 2, head triton core-serve torch" in lines


def test_plugins_shows_what_a_backend_declares_and_what_stops_it_here(install, core):
    backend = attention(
        offers=[attention_offer(device="sm100", head_dim=MultipleOf(64, up_to=256))],
        aliases=["old_name"],
        requires=[Library("acme-lib", ">=2")],
        defects=[KnownDefect(library=Library("acme-lib", "<2.3"), summary="it hangs", link="https://example.com/7")],
        flags=[Flag(name="acme_tiles", help="100% of them", choices=["big", "wee"], default="wee")],
    )
    install(acme=plugin(backend))
    status, output, _ = core("plugins --gpu h100")
    text = re.sub(r"\s+", " ", output)
    assert status == 0 and text.startswith("Backends on h100 (sm90) attention:acme (from acme, priority 1000)")
    for fact in (
        "here not usable: does not run on sm90; needs acme-lib>=2 (it is not installed)",
        "aliases old_name",
        "head_dim multiples of 64 up to 256",
        "defect acme-lib<2.3: it hangs https://example.com/7",
        "flag --acme-tiles {big,wee}: 100% of them",
    ):
        assert fact in text
    assert "100% of them" in core("plan --help")[1]


def test_plugins_says_which_architectures_each_family_serves(core):
    (section,) = [each for each in core("plugins")[1].split("\n\n") if each.startswith("Architectures by family")]
    assert "\n  minimax_m2 MiniMaxM2ForCausalLM\n" in section and "\n  transformers any that" in section
