"""Unpack the Python sources of kernel libraries, so that tests can read their signatures without installing them.

Usage: python -m tests.support.wheels FOLDER DIST==VERSION...
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

PACKAGES = ("deep_gemm/", "flashinfer/", "_flashinfer", "sgl_kernel/")


def unpack_sources(wheel, folder):
    """Extract a wheel's Python files, except the third-party trees that FlashInfer bundles under `data`."""
    with ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith(PACKAGES)]
        archive.extractall(folder, [name for name in names if name.endswith(".py") and "/data/" not in name])


if __name__ == "__main__":
    folder, *requirements = sys.argv[1:]
    with TemporaryDirectory() as downloads:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", downloads]
        subprocess.run([*download, *requirements], check=True)
        for wheel in sorted(Path(downloads).glob("*.whl")):
            unpack_sources(wheel, folder)
