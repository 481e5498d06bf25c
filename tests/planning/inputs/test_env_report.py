"""Environment reports, as people paste them."""

import pytest

from core.planning.inputs.machine.hardware import GIB, card_named
from tests.planning.support import DEEPSEEK, NVFP4, PROFILES, SMALL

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
        ("NVIDIA B300 SXM6 AC", 269),
        ("NVIDIA GB300", 278),
        ("NVIDIA GB300 WS", None),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_a_cards_name_gives_its_memory(name, gibibytes):
    card = card_named(name, PROFILES.values())
    assert (card and round(card.memory / GIB)) == gibibytes


def test_a_gb200_is_no_b200():
    assert card_named("NVIDIA GB200", PROFILES.values()).name == "gb200"
