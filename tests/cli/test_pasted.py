"""Launch lines, as people paste them."""

import io
import shlex
import subprocess

import pytest

from core.cli.pasted import UNSET, read_pasted
from tests.planning.support import SMALL

LAUNCH = "python3 -m sglang.launch_server"
SECRET = "hf_hunter2"


@pytest.mark.parametrize(
    "text",
    [
        f"{LAUNCH} --model m --tp 2",
        f"$ A=1 B='x y' {LAUNCH} \\\r\n  --model m \\  \r\n  --tp 2\r\n",
        f"# {LAUNCH} --model m --tp 2",
        f"(venv) root@gpu-1:/srv# nohup {LAUNCH} --model m --tp 2 > log 2>&1 &",
        "➜  sglang git:(main) ✗ uv run sglang serve --model m --tp 2 | tee log",
        f"Here's what I ran:\n```bash\n{LAUNCH} --model m --tp 2\n```\nand it didn't start.",
        f"I ran `{LAUNCH} --model m --tp 2` and it didn't start, see `log`.",
        f"$ {LAUNCH} \\\n> --model m \\\n> --tp 2",
        f"PS C:\\> {LAUNCH} `\r\n  --model m `\r\n  --tp 2",
        f"C:\\> {LAUNCH} ^\r\n  --model m ^\r\n  --tp 2",
        f"{LAUNCH}\n  --model m\n  --tp 2  # it's enough",
        f"{LAUNCH} \\ --model m \\ --tp 2",
        f"{LAUNCH} \\\n  --model m \\\n  # --dp 2 \\\n\n  --tp 2\necho done",
        f"#!/bin/bash\n# {LAUNCH} --model old\nexport M=m\n# M=old\nX='--tp 2'\n{LAUNCH} --model \"${{M}}\" $X",
        f"{LAUNCH} --model m --tp ${{TP:-2}}; echo $?",
        f"{LAUNCH}\u00a0\u2014model \u201cm\u201d \u2013tp 2",
        f"docker run --gpus all -p 1:1 -e A=1 image \\\n  {LAUNCH} --model m --tp 2",
        f"docker run image bash -c \"cd /srv && {LAUNCH} --model 'm' --tp 2\"",
        f"I use sglang serve a lot.\n{LAUNCH} --model m --tp 2",
        "--model m --tp 2",
        f"llm:\n  command: >\n    {LAUNCH}\n    --model m\n    --tp 2\nui:\n  command: ui --open",
        f"ssh gpu-1 'cd /srv && A=\"x y\" {LAUNCH} --model m --tp 2'",
        f'tmux new -d -s "my server" "{LAUNCH} --model m --tp 2"',
        f'sbatch --wrap="{LAUNCH} --model m --tp 2" -N 1',
        f"Here's mine, it's short: {LAUNCH} --model m --tp 2",
        f"(cd /srv && {LAUNCH} --model m --tp 2) &",
        f"{LAUNCH} --model m </dev/null >log --tp 2",
        f'X="\n  --model m\n"\nX+=" --tp 2"\n{LAUNCH} $X',
        f'TP=2\necho "TP=$TP, starting"\n{LAUNCH} --model m --tp $TP',
        f'M=m\nA=(\n  --model "$M"  # it\'s (so far) small\n  # --dp 2\n)\nA+=(--tp 2)\n{LAUNCH} "${{A[@]}}"',
        f"TP=2  # was TP=8\n{LAUNCH} --model m --tp $TP",
        f': "${{TP:=2}}"\n{LAUNCH} --model m --tp "$TP"',
        f"# {LAUNCH} \\\n#   --model old \\\n{LAUNCH} \\\n  --model m --tp 2",
        f'if [ -z "$TP" ]; then TP=2; fi\n[ -z "$1" ] && exit 1\ncd /srv || exit\n{LAUNCH} --model m --tp $TP',
        f"GPU=h200\ncase $GPU in a100) TP=8;; h*) TP=2;; *) exit 1;; esac\n{LAUNCH} --model m --tp $TP",
        f'serve() {{\n  local tp=$1; shift\n  {LAUNCH} "$@" --tp $tp\n}}\nserve 2 --model m',
        f"N=1; P=/models/m; {LAUNCH} --model ${{P##*/}} --tp $((N * 2))",
        f"sbatch <<EOF\n#!/bin/bash\nsrun {LAUNCH} --model m --tp 2\nEOF",
        f'Hi (again), this fails:\n{LAUNCH} --model m --tp 2\nIt says "no memory (see below).',
        f"[Service]\nEnvironment=TP=2\nExecStart=/usr/bin/{LAUNCH} --model m --tp $TP\nRestart=always",
        f"llm:\n  entrypoint: {LAUNCH}\n  command: >\n    --model m\n    --tp ${{TP:-2}}\n  restart: always",
        f"llm:\n  command: [--tp, 2]\n  image: a\n  entrypoint: {LAUNCH} --model m",
        f"x-base: &base\n  entrypoint: {LAUNCH}\nservices:\n  llm:\n    <<: *base\n    command: --model m --tp 2",
        f"llm:\n  environment: [TP=2]\n  command: sh -c '{LAUNCH} --model m --tp $$TP'",
        "llm:\n  image: core\n  command: --model m --tp 2",
        "containers:\n- name: a\n  command: [sglang, serve]\n  args: [--model, m, --tp, $(TP)]\n"
        "  env: [{name: TP, value: '2'}]\n  livenessProbe: {exec: {command: [curl, --fail]}}",
        "containers:\n- name: a\n  command: [bash, -c]\n"
        f"  args:\n  - |\n    TP=2\n    {LAUNCH} \\\n      --model m --tp $TP",
    ],
)
def test_a_launch_line_is_found_however_it_was_copied(text):
    assert read_pasted(text).words == ("--model", "m", "--tp", "2")


def test_quotes_are_read_as_a_shell_reads_them():
    arguments = r"""'{"a": "$B #c"}' "{\"a\": \"$B\\n\"}" a\ b '' x#y "it's" -1 --c="d e"f"""
    by_sh = subprocess.run(["sh", "-c", f"B=1; printf '%s\\n' {arguments}"], capture_output=True, text=True).stdout
    assert list(read_pasted(f"B=1; {LAUNCH} {arguments}").words) == by_sh.splitlines()


@pytest.mark.parametrize(
    "before",
    [
        'docker run -e "A=1" -e "B=x y" image',
        "docker run -e 'A=1' --env=B='x y' image",
        'Environment="A=1" "B=x y"\nExecStart=/usr/bin/env',
        "docker run image bash -c \"A=1 B='x y'",
    ],
)
def test_one_variable_never_takes_in_the_next_which_may_be_secret(before):
    closing = '"' * (before.count('"') % 2)
    assert read_pasted(f"{before} {LAUNCH} --model m{closing}").variables.items() >= {("A", "1"), ("B", "x y")}


def test_what_only_a_shell_or_the_reader_could_fill_in_stays_within_its_word():
    words = read_pasted(f'{LAUNCH} --dist-init-addr <ip>:5000 --port=<port> "${{MORE[@]}}" ${{A%/}} > log').words
    assert words == ("--dist-init-addr", f"{UNSET}:5000", f"--port={UNSET}", UNSET, UNSET)


def test_nothing_in_it_is_run_or_read_from_the_environment(core, plan, model, tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", SECRET)
    line = f"{LAUNCH} --model $MODEL --port $(touch {tmp_path}/a) --served-model-name $NAME; touch {tmp_path}/b"
    status, _, errors = core("plan --command", shlex.quote(line))
    assert status == 2 and "only a shell could fill in --model-path, --port, --served-model-name" in errors
    assert plan(model(SMALL), "--port 1 --served-model-name x --command", shlex.quote(line)).status == 0
    assert not [path for path in tmp_path.iterdir() if path.is_file()]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("vllm serve m", "holds no `python -m sglang.launch_server`"),
        (f"llm:\n  command: {LAUNCH} --model m\n image: a", "looks like a compose file"),
        (f'if [ -f a ]; then X="--tp 2"; fi\n{LAUNCH} --model m $X', "depend on a condition"),
        (f'A=(--model m)\n[ "$FP8" = 1 ] && A+=(--quantization fp8)\n{LAUNCH} "${{A[@]}}"', "depend on a condition"),
        (f"TP=1\nnvidia-smi && TP=2\n{LAUNCH} --model m --tp $TP", "only a shell could fill in --tp-size"),
        (f"TP=2 {LAUNCH} --model m --tp $TP", "only a shell could fill in --tp-size"),
        (f"f() {{ f; f; }}; f; {LAUNCH} --model m", "too deeply nested"),
        ("A=xxxxxxxx; " + "A=$A$A; " * 40 + LAUNCH, "more than 1,048,576 characters"),
        (f"containers:\n- command:\n  - {LAUNCH}\n  args:\n  - --model=m", "would miss --model"),
        (f"{LAUNCH} --model 'm", "never closed"),
        (f"{LAUNCH} --model m) --tp 2", "closing parenthesis"),
        (f"{LAUNCH} --model m --tpp 2", "in --command, there is no flag --tpp"),
    ],
)
def test_a_line_that_cannot_be_read_is_a_usage_error(core, text, complaint):
    status, _, errors = core("plan --command", shlex.quote(text))
    assert status == 2 and complaint in errors


def test_a_fix_keeps_the_libraries_variables_and_no_secret(core, model, monkeypatch):
    variables = f"export HF_TOKEN={SECRET}\nCUDA_VISIBLE_DEVICES=2,3 NCCL_AUTH={SECRET} MINE={SECRET} SGL_X={SECRET}"
    variables = f"sh -c 'NCCL_DEBUG=INFO OTHER={SECRET} ./warm-up'\n{variables}"
    line = f"{variables} {LAUNCH} --model {model(SMALL)} $MORE --tp 3 --api-key <your key> --log-requests $MORE"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode("utf-16"))))
    status, output, _ = core("plan --gpu h100 --command -")
    assert status == 3 and "\n  CUDA_VISIBLE_DEVICES=2,3 core serve " in output
    assert "HF_TOKEN, NCCL_AUTH, MINE" in output and "a variable that it does not set" in output
    assert SECRET not in output + core("plan --gpu h100 --command - --json")[1]
