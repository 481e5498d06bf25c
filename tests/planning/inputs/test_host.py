"""GPU profiles, and inspection of this host through a fake NVML."""

from types import SimpleNamespace

import pynvml
import pytest
from packaging.version import Version

from core.api import GPUS
from core.planning.inputs.machine.gpus import visible_indices
from core.planning.inputs.machine.hardware import GIB
from tests.planning.support import DENSE, PROFILES, SMALL

CARDS = [
    SimpleNamespace(name="NVIDIA A10", uuid="GPU-aa11", capability=(8, 6), total=24 * GIB, mig=None),
    SimpleNamespace(name="NVIDIA B200", uuid="GPU-ab22", capability=(10, 0), total=180 * GIB, mig=None),
]


def answer(value):
    if isinstance(value, pynvml.NVMLError):
        raise value
    return value


@pytest.fixture
def two_gpus(install, monkeypatch):
    """Returns the fake host's installed library versions, which a test may change."""
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(CARDS),
        "nvmlDeviceGetHandleByIndex": CARDS.__getitem__,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: answer(card.capability),
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(total=answer(card.total)),
        "nvmlDeviceGetMigMode": lambda card: answer(pynvml.NVMLError_NotSupported() if card.mig is None else [1, 1]),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: len(card.mig),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, index: answer(card.mig[index]),
    }
    for name, function in answers.items():
        monkeypatch.setattr(pynvml, name, function)
    versions = {"torch": Version("2.11.0"), "triton": Version("3.6.0")}
    monkeypatch.setattr("core.planning.inputs.machine.host._installed_versions", lambda _: versions)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install()
    return versions


@pytest.mark.parametrize("gpu", PROFILES)
def test_every_profile_serves_a_dense_model_with_core_alone(install, plan, model, gpu):
    install()
    report = plan(model(DENSE), "--gpu", gpu.upper())
    assert report.backends("attention") == {"triton"} and report.json["device"] in GPUS
    assert f"the {gpu} profile assumes" in report.notes


@pytest.mark.parametrize(
    ("variable", "indices"),
    [
        (None, [0, 1]),
        ("", []),
        ("-1", []),
        ("1, 0", [1, 0]),
        ("1,7,0", [1]),
        ("GPU-ab,GPU-aa11", [1, 0]),
        ("GPU-a", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(variable, indices):
    assert visible_indices(variable, [card.uuid for card in CARDS]) == indices


@pytest.mark.parametrize(("visible", "base", "card"), [("0,1", 0, 0), ("0,1", 1, 1), ("1", 0, 1), ("1,0", 1, 0)])
def test_the_base_gpu_counts_among_the_visible_ones(two_gpus, plan, model, monkeypatch, visible, base, card):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = plan(model(SMALL), "--base-gpu-id", base).json
    assert (report["device"], report["memory"]["total"]) == (["sm86", "sm100"][card], CARDS[card].total)


def split_by_mig(monkeypatch, sizes):
    """Fakes MIG as in a container: the card itself cannot report its memory, and its first slot is empty."""
    unknown = pynvml.NVMLError_InvalidArgument()
    instances = [
        SimpleNamespace(name=f"NVIDIA B200 MIG 1g.{size}gb", uuid=f"MIG-{size}", capability=unknown, total=size * GIB)
        for size in sizes
    ]
    monkeypatch.setattr(CARDS[1], "mig", [pynvml.NVMLError_NotFound(), *instances])
    monkeypatch.setattr(CARDS[1], "total", pynvml.NVMLError_NoPermission())


@pytest.mark.parametrize(
    ("visible", "device", "size"),
    [
        (None, "sm100", 23),
        ("1", "sm100", 23),
        ("MIG-45", "sm100", 45),
        ("MIG-45,MIG-23", "sm100", 45),
        ("0", "sm86", 24),
    ],
)
def test_under_mig_the_plan_is_for_the_first_visible_instance(
    two_gpus, plan, model, monkeypatch, visible, device, size
):
    split_by_mig(monkeypatch, [23, 45])
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = plan(model(SMALL)).json
    assert (report["device"], report["memory"]["total"]) == (device, size * GIB)
    assert plan(model(SMALL), "--tp 2").fixes == ["drop --tp-size"]


@pytest.mark.parametrize(
    ("sizes", "visible", "cause"), [([], "1", "has no instance"), ([23], "2", "names no whole GPU")]
)
def test_a_mig_instance_that_is_not_there_is_explained(two_gpus, plan, model, monkeypatch, sizes, visible, cause):
    split_by_mig(monkeypatch, sizes)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = plan(model(SMALL))
    assert report.json["device"] == "cpu" and cause in report.notes


def test_a_gpu_with_unified_memory_has_the_hosts(two_gpus, plan, model, monkeypatch):
    for name, value in {"name": "NVIDIA GB10", "capability": (12, 1), "total": pynvml.NVMLError_NotSupported()}.items():
        monkeypatch.setattr(CARDS[0], name, value)
    monkeypatch.setattr("core.planning.inputs.machine.host._own_memory", lambda: 120 * GIB)
    report = plan(model(SMALL), "--attention-backend torch").json
    assert (report["device"], report["memory"]["total"]) == ("sm121", 120 * GIB)


def test_a_base_gpu_that_is_not_there_is_a_usage_error(two_gpus, core, model):
    status, _, errors = core("plan", model(SMALL), "--base-gpu-id 2")
    assert status == 2 and "the host shows 2 GPUs" in errors


def test_ranks_cannot_mix_architectures(two_gpus, plan, model):
    report = plan(model(SMALL), "--tp 2")
    assert "would get NVIDIA A10 (sm86) and NVIDIA B200 (sm100)" in report.refusal
    assert report.fixes == ["drop --tp-size"]


def test_tuning_for_many_ranks_takes_one_gpu(two_gpus, core, model, tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr("core.cli.tune.rounds_by_shape", plans.append)
    monkeypatch.setattr("core.cli.tune.trials_by_shape", lambda plan, selections: [])
    core("tune", model(DENSE), "--tp 8 --tuning-table", tmp_path / "tiles.json")
    assert [(each.device, each.layout.tp) for each in plans] == [("sm86", 8)]


@pytest.mark.parametrize("cause", ["torch is a CPU build", "names no whole GPU", "driver does not answer"])
def test_a_gpu_that_goes_unused_is_explained(two_gpus, core, plan, model, monkeypatch, cause):
    def mismatched():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    if "torch" in cause:
        two_gpus["torch"] = Version("2.13.0+cpu")
    elif "driver" in cause:
        monkeypatch.setattr(pynvml, "nvmlInit", mismatched)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cc33")
    report = plan(model(SMALL))
    assert report.json["device"] == "cpu" and cause in report.notes
    status, _, errors = core("plan", model(SMALL), "--device cuda")
    assert status == 2 and cause in errors


@pytest.mark.parametrize(("limit", "status"), [("max", 0), (str(2**20), 3)])
def test_a_containers_memory_limit_bounds_a_cpu_plan(plan, model, tmp_path, monkeypatch, limit, status):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(
        "core.planning.inputs.machine.host._CONTAINER_LIMITS", [tmp_path / "absent", tmp_path / "memory.max"]
    )
    assert plan(model(SMALL), "--device cpu").status == status


@pytest.mark.parametrize("flags", ["", "--base-gpu-id 1", "--device cpu"])
def test_a_plan_for_the_output_of_core_env_is_the_plan_on_that_host(two_gpus, core, plan, model, tmp_path, flags):
    (path := tmp_path / "env.txt").write_text(core("env")[1])
    here, there = (plan(model(SMALL), flags, *more).json | {"notes": []} for more in ([], ["--env-report", path]))
    assert here["memory"].pop("total") // 2**20 == there["memory"].pop("total") // 2**20
    assert here == there


def test_the_visible_devices_of_a_pasted_command_count(two_gpus, plan, model):
    assert plan(model(SMALL), "--command 'CUDA_VISIBLE_DEVICES=1 sglang serve'").json["device"] == "sm100"


def test_the_visible_devices_of_a_pasted_command_bound_another_host_and_its_fixes(plan, model):
    large = model(DENSE | {"num_hidden_layers": 256})
    one, two = (f"--gpu h100 --command 'CUDA_VISIBLE_DEVICES={each} sglang serve'" for each in ("3", "2,3"))
    assert plan(large, one).fixes == ["use --quantization fp8"]
    assert "use --tp-size 2" in plan(large, two).fixes
    assert "but 2 are visible" in plan(large, two, "--tp 4").refusal
