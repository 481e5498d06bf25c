"""Which fixes a refusal must offer. The `plan` fixture separately checks that every offered fix is accepted."""

import json
import shlex

import pytest

from core.api import Library
from tests.planning.support import DEEPSEEK, DENSE, MOE, YARN, attention, attention_offer, plugin


def override(fields):
    return f"--json-model-override-args {shlex.quote(json.dumps(fields))}"


@pytest.mark.parametrize(
    ("flags", "fixes"),
    [
        ("--gpu h100 --tp 3", ["use --tp-size 2"]),
        ("--gpu h100 --ep 2", ["drop --ep-size", "use --tp-size 2"]),
        ("--gpu h100 --speculative-algorithm EAGLE", ["drop --speculative-algorithm"]),
        ("--gpu h100 --context-length 50000", ["use --context-length 40960"]),
        ("--gpu h100 --page-size 1000000000", ["drop --page-size"]),
        ("--gpu h100 --quantization awq", ["drop --quantization"]),
        ("--gpu h100 --assume triton==3.1", ["install triton==3.6.0"]),
        ("--gpu h100 --kv-cache-dtype float16", ["drop --kv-cache-dtype"]),
        ("--gpu a100 --kv-cache-dtype fp8_e4m3 --page-size 32", ["drop --kv-cache-dtype"]),
        ("--gpu h100 --tp 3 --attention-backend nonesuch", ["use --tp-size 2; drop --attention-backend"]),
    ],
)
def test_a_refusal_offers_the_smallest_changes_that_work(install, plan, model, flags, fixes):
    install()
    assert plan(model(DENSE), flags).fixes == fixes


def test_a_pin_can_be_dropped_or_given_what_it_lacks(install, plan, model):
    install(acme=plugin(attention(offers=[attention_offer(page_size=64)], requires=[Library("acme-lib", ">=1.4,<2")])))
    report = plan(model(DENSE), "--gpu h100 --attention-backend acme --page-size 16")
    assert report.fixes == ["drop --attention-backend", "drop --page-size; install acme-lib==1.4"]


def test_every_problem_is_listed_and_a_change_that_is_not_enough_is_not_offered(plan, model):
    report = plan(model(DEEPSEEK | {"num_hidden_layers": 61}), "--gpu a10 --tp 8 --ep 3 --attention-backend nonesuch")
    ranks, backend, memory = report.refusal.splitlines()
    assert "3 expert-parallel groups" in ranks and "nonesuch" in backend and "does not fit in memory" in memory
    assert report.fixes == []


def test_weights_that_do_not_fit_are_offered_a_smaller_format(plan, model):
    assert plan(model(MOE), "--gpu l40s").fixes == ["use --tp-size 2", "use --quantization fp8"]
    assert plan(model(DENSE), "--gpu a10 --dtype float32").fixes == ["use --tp-size 2", "use --dtype bfloat16"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"rope-scaling": YARN}, "rope-scaling, which this model lacks (did you mean rope_scaling?)"),
        (
            {"rope_scaling": {"rope_type": "yarn", "factr": 4.0, "original_max_position_embeddings": 32768}},
            "rope_scaling.factr, which this model lacks (did you mean factor?)",
        ),
    ],
)
def test_a_misspelt_override_is_corrected_and_the_context_kept(plan, model, fields, complaint):
    report = plan(model(DENSE), "--gpu h100 --context-length 100000", override(fields))
    assert complaint in report.refusal and "rope covers 40960" in report.refusal
    (fix,) = report.json["fixes"]
    assert json.loads(fix["args"][fix["args"].index("--json-model-override-args") + 1]) == {"rope_scaling": YARN}
    assert plan(shlex.join(fix["args"])).json["context_length"] == 100000


def test_the_printed_command_keeps_the_other_flags_and_survives_a_shell(core, tmp_path, model):
    folder = model(DENSE).rename(tmp_path / "my model")
    kept = ["--chunked-prefill-size -1 --trust-remote-code", override({"rope_theta": 5e5})]
    status, output, _ = core("plan", folder, "--gpu h100 --assume triton==3.7 --quantization awq", *kept)
    (command,) = [line for line in output.splitlines() if line.startswith("  core serve ")]
    assert status == 3 and "--gpu" not in command and "--assume" not in command
    assert shlex.split(command)[2:] == [
        *("--model-path", str(folder), "--json-model-override-args", '{"rope_theta":500000.0}'),
        *("--trust-remote-code", "--chunked-prefill-size=-1"),
    ]
    assert core("plan", command.removeprefix("  core serve "), "--gpu h100")[0] == 0
