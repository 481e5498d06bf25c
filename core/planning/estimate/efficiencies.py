"""The constants of an estimate: what each kind of kernel costs to start, and how near it comes to a card's peaks.

They come from timings on an H200, and for recurrent layers an H100, which docs/reference/performance.md records under
the headings named here. `benchmarks/estimates.py` checks the estimates that result.
"""

from dataclasses import dataclass

MICROSECOND = 1e-6
MEASURED_CARDS = ("h200", "h100")
"""The profiles on which estimates have been compared with measurements."""


@dataclass(frozen=True, slots=True)
class Efficiency:
    """How one kind of kernel performs."""

    start_us: float
    """The time of a call that has next to nothing to do."""
    memory: float
    """The share of the card's peak bandwidth that it reaches."""
    arithmetic: float
    """The share that it reaches of the card's peak FLOP/s, for the format in which it multiplies."""


# "Matrices", and "Where the time goes" for 16-bit GEMMs of many tokens.
GEMV = Efficiency(1.9, 0.9, 0.73)
GEMM = Efficiency(4.5, 0.9, 0.73)
QUANTIZED_GEMM = Efficiency(6.3, 0.9, 0.39)
"""A GEMM that also quantizes its activations."""
EXPERTS_GEMV = Efficiency(11, 0.9, 0.56)
EXPERTS = Efficiency(18, 0.9, 0.56)
QUANTIZED_EXPERTS = Efficiency(18, 0.9, 0.275)

UNPACKING = Efficiency(0, 0.68, 0.9)
"""What is left of the shares above if a kernel widens four-bit weights. It is fitted to "Four-bit weights"."""

# "Attention".
GQA = Efficiency(5, 0.88, 0.5)
LATENT_ATTENTION = Efficiency(12, 0.56, 0.42)
"""MLA. It also stands for the sparse and compressed variants, whose kernels have not been timed alone."""
ATTENTION_TILE = 128
"""The keys beyond its own position that a causal prefill kernel computes for a query, and masks."""
CASCADE_SEQUENCES, CASCADE_POSITIONS = 16, 512
"""The smallest batch, and the shortest prefix, for which GQA's decode reads a shared prefix only once."""
LEAST_GATHERED_HEADS = 64
"""Sparse MLA's kernels pad a rank's heads to this many."""

# "Recurrent layers". Its arithmetic is counted as six operations on each value of the state.
RECURRENT = Efficiency(3.5, 0.85, 0.055)

# "Where the time goes".
ELEMENTWISE = Efficiency(1.3, 0.85, 1)
SUSTAINED = 0.93
"""The share of a kernel's arithmetic rate, timed alone, that lasts through a run of prefill steps."""
SUSTAINED_IF_TIMED = 0.87
"""The same for the times of `core tune`, whose kernels run for too short a time to reach the card's power limit."""
GEMV_HEAD_START_US = 1.5
"""The time that a GEMV saves in a model, where it loads its weights while the small kernels before it run."""
KERNELS_AROUND_A_PASS = 14
"""The small kernels that prepare a pass's inputs, embed them and sample."""
HOST_STEP_US, HOST_REQUEST_US = 235, 6
HOST_LAUNCH_US = 20
"""The host's time to launch a kernel outside a CUDA graph."""

# "Estimates".
REQUEST_US = 2000
"""The HTTP process's work on a request, up to its first token. It does this for one request at a time."""

# None of the rest has been measured.
LINK = 0.7
"""The share of a link's bandwidth that a collective reaches."""
NETWORK_BYTES_A_SECOND = 50e9
"""Each GPU's link to other nodes: 400 Gb/s."""
LINK_HOP_US, NETWORK_HOP_US = 5, 15
"""What each doubling of a collective's ranks, and of its nodes, adds to its latency."""
