"""SGLang's spellings, its flags that core lacks, its variables and its YAML files."""

from pathlib import Path

import pytest

from core.cli.arguments import read_invocation
from core.cli.flags.sglang_flags import SGLANG_ONLY_FLAGS
from core.errors import UsageError
from core.planning.inputs.plugins.registry import discover
from core.planning.inputs.plugins.shipped_plugins import SHIPPED_PLUGINS
from core.planning.settings import core_flags, flag
from tests.planning.support import DEEPSEEK, NVFP4, SMALL, SPARSE, words

REGISTRY = discover()
SECRET = "sk-hunter2"
CUTLASS = "SGLANG_USE_CUTLASS_BACKEND_FOR_FP4_GEMM"


def settings(*arguments):
    return read_invocation(words(arguments), {}, REGISTRY, to_serve=False).settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--mem-frac .7 --tp=2 --drain .5", "--mem-fraction-static 0.7 --tp-size 2 --drain-timeout 0.5"),
        ("--speculative-algo NGRAM --context-len 99", "--speculative-algorithm NGRAM --context-length 99"),
        ("--tensor_parallel_size 2 --trust-remote-code=true", "--tp-size 2 --trust-remote-code"),
        ("--disable-decode-cuda-graph --dsa-decode-backend triton", "--disable-cuda-graph --nsa-decode-backend triton"),
        ("--cuda-graph-bs 1 48 8 --tp 2", "--cuda-graph-max-bs-decode 48 --tp 2"),
        ("--context-length 32Ki --max-total-tokens 1.5M", "--context-length 32768 --max-total-tokens 1500000"),
        ("--chunked-prefill-size 2k --log-level INFO", "--chunked-prefill-size 2000"),
        ("--max-total-tokens 100_000", "--max-total-tokens 100000"),
        ("--trust-remote-code True --log-requests false --enable-lora false", "--trust-remote-code"),
        ("--tp 2 --tp 4 --enable-metrics --lora-eviction-policy lru", "--tp 4"),
    ],
)
def test_spellings_of_the_same_settings(typed, meant):
    assert settings("m", typed) == settings(meant, "m") != settings("m")


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("--context-length 128K", "k, M or G, for powers of 1000, or in Ki"),
        (
            "--speculative-num 3",
            "short for more than one flag: --speculative-num-draft-tokens, --speculative-num-steps",
        ),
        ("--enable-metircs", "did you mean --enable-metrics?"),
        ("-tp 2", "did you mean --tp?"),
        ("--schedule-policy lpm -tp 2", "did you mean --tp?"),
        ("--disable-shared-experts-fusion \u2013tp 2", r"'\u2013tp' is no flag as typed"),
        ("--max-prefill-tokens 8192 '--tp 2'", "'--tp' is no flag as typed"),
        ("--cuda-graph-bs 1 2 ' '", "a space after a backslash"),
        ("--max-model-len 4096", "it is vLLM's; did you mean --context-length?"),
        (
            "--mem-frac 85% --tp 0",
            "a number, written as in 0.85; --tp-size cannot be '0': it takes a whole number >= 1",
        ),
        ("--config '~no-such-user/flags.yaml'", "cannot read ~no-such-user/flags.yaml"),
        ("--tp", "--tp-size needs a value"),
        ("--trust-remote-code=maybe", "is a switch"),
        ("--prot 1 --hots x", "--prot (did you mean --port?); there is no flag --hots"),
        ("--tp 0 --dtype bfloat", "; --dtype cannot be 'bfloat'"),
    ],
)
def test_a_mistake_is_named_with_what_was_meant(typed, complaint):
    with pytest.raises(UsageError) as raised:
        settings("m", typed)
    assert complaint in str(raised.value)


def test_every_sglang_only_flag_is_answered_by_name_and_no_free_value_is_repeated():
    of_plugins = [flag(name) for each in REGISTRY.flags.values() for name in (each.name, *each.aliases)]
    assert not {f"--{each.name}" for each in SGLANG_ONLY_FLAGS} & {*core_flags(), *of_plugins}
    for each in SGLANG_ONLY_FLAGS:
        name = "--" + each.name.replace("*", "zz")
        value = [] if each.is_switch else ["7" if each.neutral else SECRET]
        said = read_invocation(["m", name, *value], {}, REGISTRY, to_serve=False).extras
        (text,) = [*said.notes, *(problem.message for problem in said.problems)]
        assert name in text and bool(said.problems) == each.refused and SECRET not in repr(said)


def test_features_that_core_lacks_are_refused_together_and_one_fix_does_without_them(plan, model):
    lacked = "--uno-lora-path a=b c=d --lora-eviction-policy lru --enable-pdmux --enable-deepep-moe"
    report = plan(model(SMALL), "--gpu h100 --tp 3 --kv-cache-dtype fp8_e5m2 --tool-call-parser qwne", lacked)
    assert len(report.json["problems"]) == 6 and "did you mean qwen?" in report.refusal
    assert report.fixes == [
        "drop --uno-lora-path, --lora-eviction-policy, --enable-pdmux, --enable-deepep-moe, --tool-call-parser; "
        "use --kv-cache-dtype fp8_e4m3, --tp-size 2"
    ]


def test_a_flag_that_asks_for_nothing_gets_a_note(plan, model):
    report = plan(
        "--enable-metrics", model(SMALL), "--gpu h100 --pp-async-batch-depth 1 --moe-dp-size 1 --hicache-ratio 2"
    )
    assert report.status == 0
    for name in ("--enable-metrics", "--pp-async-batch-depth", "--moe-dp-size", "--hicache-ratio"):
        assert f"{name} has no effect" in report.notes


@pytest.mark.parametrize("given", [f"--ssl-keyfile-password={SECRET}", f"--ssl-keyfile {SECRET}"])
def test_a_protection_that_core_lacks_is_refused_and_its_fix_stays_off_the_network(core, plan, model, given):
    arguments = model(SMALL), "--device cpu --load-format dummy --port 0 --host 0.0.0.0", given
    (fix,) = plan(*arguments).json["fixes"]
    assert "--host" not in fix["args"] and SECRET not in str(plan(*arguments))
    status, _, errors = core("serve", *arguments, "--host 127.0.0.1")
    assert status == 3 and SECRET not in errors


def test_a_fix_neither_shows_nor_loses_the_key(core, plan, model):
    arguments = model(SMALL), f"--gpu h100 --tp 3 --api-key {SECRET} --admin-api {SECRET}"
    output = core("plan", *arguments)[1]
    assert '--api-key "$CORE_API_KEY"' in output and '--admin-api-key "$CORE_ADMIN_API_KEY"' in output
    assert SECRET not in output + str(plan(*arguments))


def test_the_key_comes_from_a_flag_a_file_or_a_variable_and_is_never_empty(tmp_path):
    def key(*arguments, **environment):
        asked = read_invocation(words(["m", *arguments]), environment, REGISTRY, to_serve=True)
        assert SECRET not in repr(asked)
        return asked.api_key

    (path := tmp_path / "flags.yaml").write_text(f"api-key: {SECRET}")
    assert (
        key("--api-key", SECRET, CORE_API_KEY="x") == key(CORE_API_KEY=f"{SECRET}\n") == key("--config", path) == SECRET
    )
    assert key() is None
    path.write_text("api-key:")
    for empty in (lambda: key("--api-key ''"), lambda: key(CORE_API_KEY=" "), lambda: key("--config", path)):
        with pytest.raises(UsageError, match="is empty"):
            empty()


@pytest.mark.parametrize(
    "given",
    [
        f"--apikey {SECRET}",
        f"--apikey={SECRET}",
        f"HF_TOKEN={SECRET}",
        f"--api-key a {SECRET}",
        f"--admin-api-key -{SECRET} --tpp 2",
        f"' --api-key {SECRET}'",
        f"--tokenizer-path s3://me:{SECRET}@a/b",
    ],
)
def test_a_usage_error_repeats_no_secret(core, given):
    status, _, errors = core("plan m", given)
    assert status == 2 and SECRET not in errors


def test_a_plugins_flag_with_a_value_that_it_lacks_is_a_refusal(plan, model):
    report = plan(model(SMALL), "--gpu h100 --dsa-decode-backend tilelang")
    assert "tilelang is not supported; it takes auto" in report.refusal
    assert report.fixes == ["drop --nsa-decode-backend"]
    assert len(plan(model(DEEPSEEK | SPARSE), "--gpu h200 --dsa-decode-backend fa3").json["problems"]) == 1


def test_a_chat_template_must_be_readable_unless_it_is_on_another_host(plan, model):
    assert plan(model(SMALL), "--gpu h100 --chat-template llama-2").fixes == ["drop --chat-template"]
    assert plan(model(SMALL), "--device cpu --chat-template /absent/a.jinja").fixes == ["drop --chat-template"]
    assert "was not checked" in plan(model(SMALL), "--gpu h100 --chat-template /absent/a.jinja").notes


def test_a_variable_pins_a_backend_and_a_fix_overrides_it(plan, model, monkeypatch):
    monkeypatch.setenv(CUTLASS, "1")
    monkeypatch.setenv("SGLANG_SOMETHING", SECRET)
    folder = model(DEEPSEEK, NVFP4)
    report = plan(folder, "--gpu h200")
    assert f"{CUTLASS} is read as --fp4-gemm-backend flashinfer_cutlass" in report.notes
    assert "SGLANG_SOMETHING has no effect" in report.notes and SECRET not in str(report)
    assert report.json["fixes"][0]["args"][-4:-2] == ["--fp4-gemm-backend", "auto"]


YAML = """\
```yaml
# Größe
model-path: m
tensor_parallel_size: 2
revision: 1.10
trust-remote-code: yes
disable-radix-cache: false
enable-lora: false
served-model-name:
context-length: 4k
cuda-graph-bs: [1, 16]
exclude-backend: [a, b]
json-model-override-args: {rope_theta: 5000}
```
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_yaml_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (path := tmp_path / "flags.yaml").write_text(YAML, encoding, newline="\r\n")
    assert settings("--context-length 8k --config", path) == settings(
        "m --tp 2 --revision 1.10 --trust-remote-code --context-length 8000 --cuda-graph-max-bs 16",
        """--exclude-backend a --exclude-backend b --json-model-override-args '{"rope_theta": 5000}'""",
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("tp-sise: 2", "there is no flag --tp-sise (did you mean --tp-size?)"),
        ("- tp-size", "must map flags to values"),
        (f"tp: 2\n\tapi-key: {SECRET}", "not valid YAML at line 2, column 1; YAML allows no tab there"),
        (f"api-key: *{SECRET}", "not valid YAML at line 1"),
        ("served-model-name: größe", "save the file as UTF-8"),
    ],
)
def test_a_broken_yaml_file_is_named_without_quoting_it(core, tmp_path, text, complaint):
    (path := tmp_path / "flags.yaml").write_text(text, "cp1252")
    status, _, errors = core("plan m --config", path)
    assert status == 2 and complaint in errors and str(path) in errors and SECRET not in errors


def test_a_missing_plugin_gets_its_install_command(install, plan, model):
    install()
    report = plan(model(DEEPSEEK), "--gpu b200 --moe-runner-backend flashinfer_trtllm")
    *program, source = words([report.refusal.splitlines()[-1]])
    assert program == ["pip", "install"] and Path(source.removesuffix("[cuda]"), "pyproject.toml").exists()
    assert source.endswith("plugins/moe_flashinfer_trtllm[cuda]")


@pytest.mark.parametrize("provider", SHIPPED_PLUGINS, ids=lambda each: each.folder)
def test_what_is_said_of_an_absent_plugin_is_true_of_it(provider):
    own = [each for each in REGISTRY.backends if each.plugin == provider.distribution]
    names = {f"{e.kind}:{name}" for e in own for name in (e.backend.name, *e.backend.aliases)}
    names |= {f"transfer:{n}" for n, plugin in REGISTRY.transfer_plugins.items() if plugin == provider.distribution}
    assert set(provider.backends) == names
    assert set(provider.flags) == {name for e in own for f in e.backend.flags for name in (f.name, *f.aliases)}
    project = (Path(__file__).parents[2] / "plugins" / provider.folder / "pyproject.toml").read_text()
    assert provider.has_cuda_extra == ("\ncuda = " in project)


def test_every_bundled_plugin_can_be_named_when_it_is_absent():
    folders = {each.parent.name for each in Path(__file__).parents[2].glob("plugins/*/pyproject.toml")}
    assert {each.folder for each in SHIPPED_PLUGINS} == folders


def test_the_page_of_flags_is_current(core):
    page = Path(__file__).parents[2] / "docs/reference/sglang-flags.md"
    assert core("flags")[1] == page.read_text(), "run `make docs`"
