"""Settings for a run of the whole repository. What a plugin's tests need is in `core.testing.pytest_plugin`."""

import gc
import os

gc.set_threshold(50_000)  # Collect less often: every full collection walks all of torch and transformers.
os.environ["COLUMNS"] = ""  # Reports wrap at this width, and importing readline sets it for every child process.


def pytest_collection_finish():
    gc.freeze()  # What collection imported lives to the end, so no later garbage collection needs to walk it.
