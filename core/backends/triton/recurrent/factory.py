"""The factory of the Triton recurrent backend, which selects the chunked or the token-by-token kernels."""

from core.api import BuildContext, RecurrentNeed
from core.backends.triton.recurrent.decode import Decode
from core.backends.triton.recurrent.layer import TritonRecurrent
from core.backends.triton.recurrent.prefill import Prefill


def make_kernel(need: RecurrentNeed, context: BuildContext) -> TritonRecurrent:
    return Prefill(need, context) if need.phase == "prefill" else Decode(need, context)
