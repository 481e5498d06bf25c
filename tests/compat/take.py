"""Saves the interface of the installed core as that of a release: `python -m tests.compat.take`."""

import hashlib
import json
import re
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import core as package
from tests.compat import embedded, flags, frozen, http_api, python_api, saved_files
from tests.compat.support import RELEASES_FOLDER, core, write_model

_PINNED_BLACKWELL = "--attention-backend trtllm_mla --moe-runner-backend flashinfer_trtllm --fp8-gemm-backend cutlass"
PLANS = {
    "cpu": "tiny-moe --device cpu",
    "dense": "dense --gpu h100",
    "dense-fp8": "dense-fp8 --gpu h200 --kv-cache-dtype fp8_e4m3",
    "dense-awq": "dense-awq --gpu a100 --speculative-algorithm NGRAM",
    "moe-fp8-cutlass": "moe-fp8 --gpu h100 --tp 2 --ep 2 --moe-runner-backend cutlass --fp8-gemm-backend cutlass",
    "sparse-mtp": "sparse-fp8 --gpu h200 --tp 8 --speculative-algorithm NEXTN --nsa-prefill-backend flashmla_sparse",
    "blackwell": f"deepseek-fp8 --gpu b200 --tp 8 {_PINNED_BLACKWELL}",
}
"""Each is a model of `models.json` and its flags."""
_CHECKOUT = Path(package.__file__).parents[1]


def take(release, scratch):
    release.mkdir()  # A release that exists is never taken again.
    _write(release / "python.json", python_api.describe_modules(python_api.public_names()))
    _write(release / "engine.json", embedded.describe_engines(scratch))
    _write(release / "flags.json", {"commands": flags.describe_commands(), **flags.sglang_flags()})
    _write(release / "http.json", http_api.describe_server(scratch))
    _write(release / "tuning_keys.json", saved_files.describe_tuning_keys())
    shutil.copy(max(_CHECKOUT.glob("tests/**/tuning_table_schema_*.json")), release / "tuning_table.json")
    (release / "plans").mkdir()
    for name, command in PLANS.items():
        model, *own = command.split()
        done = core("plan", write_model(scratch, model), *own, "--json")
        assert done.status == 0, done
        (release / "plans" / f"{name}.json").write_text(done.output)
    _write(release / "plans.json", {"commands": PLANS, "backends": saved_files.installed_backends()})
    _archive_plugins(release / "plugins.tar.gz", scratch)
    files = sorted(each for each in release.rglob("*") if each.is_file())
    sums = [f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.relative_to(release)}\n" for each in files]
    (release / "SHA256SUMS").write_text("".join(sums))


def _write(path, snapshot):
    """Each innermost list or object takes one line, which keeps the files short enough to read."""
    text = json.dumps(snapshot, indent=1, sort_keys=True)
    folded = re.sub(r"(?m)[\[{]\n(?:.*[^\[{\n]\n)+? *[\]}]", lambda found: re.sub(r"\n *", " ", found[0]), text)
    path.write_text(folded + "\n")


def _archive_plugins(path, scratch):
    def source_only(member):
        is_built = "__pycache__" in member.name or ".egg-info" in member.name
        # The shipped plugins' tests import this repository's own, and so cannot be frozen.
        left_out = ["build"] if member.name.startswith("scaffold-") else ["build", "tests"]
        is_left_out = is_built or any(part in left_out for part in Path(member.name).parts[1:2])
        return None if is_left_out else member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with chdir(scratch):
        for kind in frozen.KINDS:
            assert core("new-plugin", kind, f"scaffold-{kind}").status == 0
    with tarfile.open(path, "w:gz") as archive:
        for project in sorted([*_CHECKOUT.glob("plugins/*/pyproject.toml"), *scratch.glob("*/pyproject.toml")]):
            archive.add(project.parent, project.parent.name, filter=source_only)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        take(RELEASES_FOLDER / package.__version__, Path(folder))
