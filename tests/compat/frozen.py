"""Runs a release's archived plugins against today's core.

They have the names of today's plugins, so they live in a process of their own, where they come first on the path.
"""

import os
import pkgutil
import sys
import tarfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from tests.compat.support import MODELS

KINDS = ("quant", "moe", "attention", "speculative")
"""The archive holds the output of `core new-plugin KIND scaffold-KIND` for each."""
_KERNEL_LIBRARIES = {"flashinfer", "sgl_kernel"}


def unpack(release, folder):
    """Returns the plugins' folders, each with the metadata that installing it would write."""
    with tarfile.open(release / "plugins.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    for path in folder.glob("*/pyproject.toml"):
        project = tomllib.loads(path.read_text())["project"]
        name, version, entries = project["name"], project["version"], project["entry-points"]["core.plugins"]
        (info := path.with_name(f"{name.replace('-', '_')}-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text("\n".join(["[core.plugins]", *map(" = ".join, entries.items())]))
    return sorted(each.parent for each in folder.glob("*/pyproject.toml"))


def process_with(plugins):
    """An executor whose one process has these plugins installed, and no GPU."""
    return ProcessPoolExecutor(1, get_context("spawn"), _install, [plugins])


def _install(plugins):
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    sys.path[:0] = map(str, plugins)


def import_faults(plugins):
    """Imports every module of every plugin, as far as the kernel libraries are installed."""
    faults = []
    for package in (each.parent for plugin in plugins for each in plugin.glob("core_*/__init__.py")):
        assert Path(import_module(package.name).__file__).parent == package, "today's plugin hides the archived one"
        for module in pkgutil.walk_packages([str(package)], f"{package.name}."):
            try:
                import_module(module.name)
            except Exception as error:
                if not (isinstance(error, ImportError) and (error.name or "").partition(".")[0] in _KERNEL_LIBRARIES):
                    faults.append(f"{module.name} cannot be imported: {error!r}")
    return faults


def verify(name, interpret, offer, case):
    from core.testing import assert_verified

    assert_verified(name, interpret=interpret, offer=offer, case=case)


def generate_like_transformers(folder, model, flags):
    """Checks greedy output against transformers on random weights. Returns the plugins that were bound."""
    import torch
    import transformers

    from core import Engine, SamplingParams

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[model])
    oracle = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, tensor in oracle.state_dict().items():
        tensor.normal_(float("norm" in name), 0.15)
    oracle.save_pretrained(folder)

    engine = Engine(folder, device="cpu", skip_tokenizer_init=True, max_total_tokens=256, **flags)
    prompt, params = list(range(3, 23)), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    (output,) = engine.generate([prompt], params)
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, -6:].log_softmax(-1).max(-1)
    assert output.token_ids == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor([e.value for e in output.logprobs]), expected.values, atol=1e-3, rtol=0)
    return {each.plugin for each in engine.plan.bindings}
