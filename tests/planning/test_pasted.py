"""Launch lines and environment reports, as people paste them."""

import io
import shlex
import subprocess

import pytest

from core.cli.pasted import read_pasted
from core.planning.hardware import GIB, PROFILES, card_named
from tests.planning.support import DEEPSEEK, NVFP4, SMALL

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
    ],
)
def test_a_launch_line_is_found_however_it_was_copied(text):
    assert read_pasted(text).words == ("--model", "m", "--tp", "2")


def test_quotes_are_read_as_a_shell_reads_them():
    arguments = r"""'{"a": "$B #c"}' "{\"a\": \"$B\\n\"}" a\ b '' x#y "it's" -1 --c="d e"f"""
    by_sh = subprocess.run(["sh", "-c", f"B=1; printf '%s\\n' {arguments}"], capture_output=True, text=True).stdout
    assert list(read_pasted(f"B=1; {LAUNCH} {arguments}").words) == by_sh.splitlines()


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
        (f"{LAUNCH} --model 'm", "never closed"),
        (f"{LAUNCH} --model m --tpp 2", "in --command, there is no flag --tpp"),
    ],
)
def test_a_line_that_cannot_be_read_is_a_usage_error(core, text, complaint):
    status, _, errors = core("plan --command", shlex.quote(text))
    assert status == 2 and complaint in errors


def test_a_fix_keeps_the_libraries_variables_and_no_secret(core, model, monkeypatch):
    variables = f"export HF_TOKEN={SECRET}\nCUDA_VISIBLE_DEVICES=2,3 NCCL_AUTH={SECRET} MINE={SECRET} SGL_X={SECRET}"
    line = f"{variables} {LAUNCH} --model {model(SMALL)} $MORE --tp 3 --api-key <your key> --log-requests $MORE"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode("utf-16"))))
    status, output, _ = core("plan --gpu h100 --command -")
    assert status == 3 and "\n  CUDA_VISIBLE_DEVICES=2,3 core serve " in output
    assert "HF_TOKEN, NCCL_AUTH, MINE" in output and "a variable that it does not set" in output
    assert SECRET not in output + core("plan --gpu h100 --command - --json")[1]


REPORT = """\
It crashes on GPU 0: sometimes. We used flashinfer-python: 0.5.0 before.
Traceback (most recent call last):
  File "/srv/triton: 1.py", line 3, in <module>
RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED
```
Python: 3.12.3 (main, Jan 22 2026, 20:57:42) [GCC 13.3.0]
CUDA available: True
GPU 0,1,2,3: NVIDIA B200
GPU 0,1,2,3 Compute Capability: 10.0
CUDA_HOME: /usr/local/cuda
NVCC: Cuda compilation tools, release 13.0, V13.0.88
PyTorch: 2.11.0+cu130
sgl_kernel: 0.3.21
flashinfer_python: 0.6.3
flashinfer_jit_cache: Module Not Found
triton: 3.6.0
NVIDIA Topology:
\tGPU0\tGPU1
```
Größe: triton: 2.0 didn't help.
"""


@pytest.mark.parametrize(
    "content",
    [
        REPORT.encode(),
        REPORT.replace("\n", "\r\n").encode("utf-16"),
        REPORT.replace("\n", "\n> ").encode("cp1252"),
        REPORT.replace("\n", " ").replace("r_p", "r\\_p").encode(),
    ],
    ids=["plain", "powershell", "quoted", "rendered"],
)
def test_a_report_gives_the_gpus_and_the_libraries(plan, model, tmp_path, content):
    (path := tmp_path / "report.txt").write_bytes(content)
    report = plan(model(DEEPSEEK, NVFP4), "--tp 8 --moe-runner-backend flashinfer_trtllm --env-report", path)
    assert "flashinfer-python 0.6.3, sglang-kernel 0.3.21, torch 2.11.0+cu130, triton 3.6.0, nvcc" in report.notes
    assert "but 4 are visible" in report.refusal and "known defect with flashinfer-python 0.6.3" in report.refusal


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("It crashed.", "holds no output of `core env`"),
        (REPORT.replace("CUDA available", "ROCM available"), "is from a ROCM host"),
        (REPORT.replace("B200", "Z9"), "how much memory its NVIDIA Z9 has; add --gpu"),
        ("CUDA available: False\ntriton: 3.6.0", "shows no GPU"),
    ],
)
def test_a_report_that_describes_no_host_is_a_usage_error(core, model, tmp_path, text, complaint):
    (path := tmp_path / "report.txt").write_text(text)
    status, _, errors = core("plan", model(SMALL), "--env-report", path)
    assert status == 2 and complaint in errors


def test_a_profile_replaces_only_a_reports_gpus(plan, model, tmp_path):
    (path := tmp_path / "report.txt").write_text(REPORT.replace("B200", "Z9"))
    report = plan(model(SMALL), "--gpu h100 --env-report", path).json
    assert (report["device"], report["libraries"]["torch"]) == ("sm90", "2.11.0+cu130")


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [
        ("NVIDIA A100-SXM4-40GB", 40),
        ("NVIDIA A100 80GB PCIe", 80),
        ("NVIDIA A10", 22),
        ("NVIDIA H20", 96),
        ("NVIDIA H20-3e", 140),
        ("NVIDIA H200", 140),
        ("NVIDIA H100 NVL", 94),
        ("NVIDIA L4", 22),
        ("NVIDIA L40S", 45),
        ("NVIDIA GeForce RTX 4090", 24),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_a_cards_name_gives_its_memory(name, gibibytes):
    card = card_named(name)
    assert (card and round(card.memory / GIB)) == gibibytes


def test_a_gb200_is_no_b200():
    assert card_named("NVIDIA GB200") == PROFILES["gb200"]
