"""Turns the TP, PP, DP, EP and node flags into a `Layout` of ranks, and reports combinations that cannot work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from core.api import CPU
from core.plan import Layout, NodePlan
from core.planning.inputs.machine.host import Host
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings
from core.planning.wording import listed

GPUS_IN_A_NODE = 8
_MAX_PROPOSED = 32
_MAX_RANKS = 1024


@dataclass(frozen=True, slots=True)
class ParallelismChoice:
    """The layout of ranks and this node's place in it, with any problems and notes about the parallel flags."""

    layout: Layout
    """The requested layout. If there are problems, it is the nearest valid one, so that planning can go on."""
    node: NodePlan
    sharing: int
    """How many ranks share one device's memory."""
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]


def choose_parallelism(settings: Settings, host: Host) -> ParallelismChoice:
    """Build the layout of ranks from the parallel flags, and check it against the host's GPUs."""
    tp, on_gpu = min(settings.tp_size, _MAX_RANKS), host.device.architecture != CPU
    attention_dp, replicas = _data_parallelism(settings)
    pp = min(settings.pp_size, _MAX_RANKS)
    default: Literal["none", "gloo", "nccl"] = "none" if tp * pp == 1 else "nccl" if on_gpu else "gloo"
    layout = Layout(
        tp=tp,
        ep=1 if tp % settings.ep_size else settings.ep_size,
        attention_dp=1 if tp % attention_dp else attention_dp,
        replicas=replicas,
        nodes=1 if tp * pp % settings.nnodes else settings.nnodes,
        collectives=default if settings.dist_backend == "auto" else settings.dist_backend,
        pp=pp,
    )
    node = NodePlan(
        rank=settings.node_rank,
        address=settings.dist_init_addr,
        timeout=settings.dist_timeout,
        first_gpu=settings.base_gpu_id,
        gpu_step=settings.gpu_id_step,
    )
    sharing = 1 if on_gpu and node.gpu_step else layout.local_ranks
    problems = (*_divisibility_problems(settings), *_placement_problems(settings, layout, host))
    return ParallelismChoice(layout, node, sharing, problems, tuple(_notes(settings, layout)))


def other_parallel_sizes(settings: Settings, of_experts: bool) -> tuple[Edit, ...]:
    """Suggest other TP sizes for a site that cannot be sharded. If it is an MoE site, other EP sizes come first."""
    tp = settings.tp_size
    sizes = sorted({*_divisors(tp), *(2**n for n in range(tp.bit_length()))} - {tp}, reverse=True)
    groups = [size for size in _divisors(tp) if size > settings.ep_size]
    fewer = [size for size in _divisors(tp) if size < settings.ep_size]
    regrouped = groups + fewer[::-1] if of_experts else []
    return *(Edit("ep_size", size) for size in regrouped), *(Edit("tp_size", size) for size in sizes)


def more_ranks(settings: Settings, host: Host) -> tuple[Edit, ...]:
    """Suggest larger TP sizes, and for a pipeline more stages, for a model that does not fit in memory.

    More nodes are suggested only if this node has a full set of eight GPUs, or is a profile.
    """
    if host.device.architecture == CPU:
        return ()
    in_node = len(host.gpus) or GPUS_IN_A_NODE
    most = max(in_node * settings.nnodes, _MAX_PROPOSED if in_node == GPUS_IN_A_NODE else 0)
    tp, pp = settings.tp_size, settings.pp_size
    larger = [("tp_size", 2**n, 2**n * pp) for n in range(most.bit_length()) if tp < 2**n <= most // pp]
    larger += (
        [("pp_size", 2 * pp, 2 * pp * tp)] if pp > 1 and (in_node == GPUS_IN_A_NODE or 2 * pp * tp <= most) else []
    )
    return tuple(
        Edit(setting, size, (Edit("nnodes", -(-ranks // in_node)),) if ranks > in_node * settings.nnodes else ())
        for setting, size, ranks in larger
    )


def _data_parallelism(settings: Settings) -> tuple[int, int]:
    """Return the number of DP-attention groups and the number of whole replicas."""
    if settings.enable_dp_attention:
        return settings.attn_dp_size if settings.attn_dp_size > 1 else settings.dp_size, 1
    return settings.attn_dp_size, settings.dp_size


def _divisors(number: int) -> Sequence[int]:
    return [each for each in range(1, min(number, _MAX_RANKS) + 1) if number % each == 0]


def _divisibility_problems(settings: Settings) -> Iterator[Problem]:
    tp, (groups, _) = settings.tp_size, _data_parallelism(settings)
    dp_setting = "attn_dp_size" if settings.attn_dp_size > 1 else "dp_size"
    for setting, count, noun in [
        (dp_setting, groups, "DP-attention groups"),
        ("ep_size", settings.ep_size, "expert-parallel groups"),
        ("nnodes", settings.nnodes if settings.pp_size == 1 else 1, "nodes"),
    ]:
        if tp % count:
            fewer = max(each for each in _divisors(tp) if each < count)
            edits = (Edit(setting, fewer), Edit("tp_size", -(-tp // count) * count))
            yield Problem(f"--tp-size is {tp}, which does not divide into {count} {noun}", edits)
    if (pp := settings.pp_size) > 1 and tp * pp % (nodes := settings.nnodes):
        fewer = max(each for each in _divisors(tp * pp) if each < nodes)
        message = f"--tp-size {tp} and --pp-size {pp} give {tp * pp} ranks, which do not divide into {nodes} nodes"
        yield Problem(message, (Edit("pp_size", nodes), Edit("nnodes", fewer)))


def _placement_problems(settings: Settings, layout: Layout, host: Host) -> Iterator[Problem]:
    on_gpu = host.device.architecture != CPU
    if (ranks := settings.tp_size * settings.pp_size * layout.replicas) > _MAX_RANKS:
        yield Problem(f"the parallel sizes give {ranks} ranks, and {_MAX_RANKS} is the most", _fewer_ranks(settings))
    if settings.enable_dp_attention and len({1, settings.dp_size, settings.attn_dp_size}) == 3:
        message = "--enable-dp-attention makes --dp-size another name for --attn-dp-size, but the two differ"
        yield Problem(message, (Edit.drop("dp_size"), Edit.drop("attn_dp_size")))
    if settings.nnodes > 1 and layout.replicas > 1:
        message = "whole replicas (--dp-size) cannot span nodes; start a server for each"
        yield Problem(message, (Edit("enable_dp_attention", True), Edit.drop("dp_size")))
    if settings.node_rank >= settings.nnodes:
        message = f"--node-rank is {settings.node_rank}, but it counts from 0 and --nnodes is {settings.nnodes}"
        yield Problem(message, (Edit.drop("node_rank"),))
    if layout.collectives == "nccl" and not on_gpu:
        yield Problem("--dist-backend nccl needs GPUs", (Edit.drop("dist_backend"),))
    elif layout.collectives == "nccl" and layout.replica_ranks > 1 and not settings.gpu_id_step:
        message = "with --gpu-id-step 0 the ranks share a GPU, which NCCL does not allow"
        yield Problem(message, (Edit.drop("gpu_id_step"), Edit("dist_backend", "gloo")))
    last, visible = settings.base_gpu_id + (layout.local_ranks - 1) * settings.gpu_id_step, len(host.gpus)
    elsewhere = Edit.drop("base_gpu_id"), Edit.drop("gpu_id_step"), *_fewer_ranks(settings)
    used = {each.architecture: each for each in host.gpus[settings.base_gpu_id : last + 1 : settings.gpu_id_step or 1]}
    if visible and last >= visible:
        message = f"this node's {layout.local_ranks} ranks need GPUs up to number {last}, but {visible} are visible"
        yield Problem(message, elsewhere)
    elif len(used) > 1:
        yield Problem(
            f"ranks need GPUs of one architecture, and would get {listed(map(str, used.values()))}", elsewhere
        )


def _fewer_ranks(settings: Settings) -> tuple[Edit, ...]:
    halves = reversed(range(min(settings.tp_size - 1, _MAX_RANKS).bit_length()))
    return Edit.drop("dp_size"), *(Edit("tp_size", 2**power) for power in halves), Edit.drop("pp_size")


def _notes(settings: Settings, layout: Layout) -> Iterator[str]:
    if layout.nodes > 1 and not settings.dist_init_addr:
        yield "to serve, every node needs --dist-init-addr HOST:PORT, an address of node 0"
    if settings.nnodes == 1 and settings.dist_init_addr:
        yield "--dist-init-addr has no effect on one node"
    if layout.collectives == "nccl" and layout.replica_ranks > 1:
        yield "NCCL across GPUs has never been run"
