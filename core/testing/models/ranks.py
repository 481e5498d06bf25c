"""Run a parallel plan with each rank as a thread of the test's process, which starts far faster than a process.

Everything but the transport of the collectives is real. The ranks take turns, each running until its next collective:
threads that compete for the GIL waste more time than they work, and later ranks find the first one's probes cached.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, permutations
from pathlib import Path
from queue import SimpleQueue
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, TypeVar

import torch
from torch import Tensor

from core.engine.worker.build import build, build_pooling
from core.engine.worker.loop import EngineLoop
from core.engine.worker.pooling_loop import PoolingLoop
from core.engine.worker.rendezvous import form_groups
from core.layers.groups import Group, Ranks
from core.messages.sampling_params import SamplingParams
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.registry import discover
from core.planning.settings import make_settings
from core.text.embedding import Vectors
from core.text.frontend import Frontend, Prompt, TextSettings
from core.text.generation import Output

_Result = TypeVar("_Result")
_TIMEOUT_S = 600
"""How long a rank waits for the turns of all the others, so that a deadlock fails a test instead of hanging it."""


@dataclass(slots=True)
class _Shared:
    """What the threads of one group share."""

    barrier: Barrier
    board: list[Any]
    """A slot for each rank's part in a collective."""
    mail: dict[tuple[int, int], SimpleQueue[Tensor | None]]
    """The tensors on their way, by sender and receiver. None says that a rank has failed."""

    @classmethod
    def among(cls, size: int) -> "_Shared":
        mail = {pair: SimpleQueue[Tensor | None]() for pair in permutations(range(size), 2)}
        return cls(Barrier(size, timeout=_TIMEOUT_S), [None] * size, mail)

    def abort(self) -> None:
        self.barrier.abort()
        for queue in self.mail.values():
            queue.put(None)


class ThreadGroup(Group):
    """One rank's view of a group of threads."""

    def __init__(self, rank: int, shared: _Shared, turn: Lock) -> None:
        self.rank, self.size, self._shared = rank, len(shared.board), shared
        self._turn = turn
        """The lock that the one running rank holds."""

    def exchange(self, kind: str, x: Tensor) -> Tensor:
        """Return every rank's tensor, stacked. Fails unless all are in the same kind of collective."""
        self._shared.board[self.rank] = kind, x.clone()
        with self._waiting():
            self._shared.barrier.wait()
            posts = list(self._shared.board)
            self._shared.barrier.wait()
        assert {(each, tensor.shape) for each, tensor in posts} == {(kind, x.shape)}, "the ranks are out of step"
        return torch.stack([tensor for _, tensor in posts])

    def send(self, x: Tensor, rank: int) -> Callable[[], None]:
        self._shared.mail[self.rank, rank].put(x.clone())
        return lambda: None

    def receive(self, x: Tensor, rank: int) -> None:
        with self._waiting():
            sent = self._shared.mail[rank, self.rank].get(timeout=_TIMEOUT_S)
        if sent is None:
            raise BrokenBarrierError
        assert (sent.shape, sent.dtype) == (x.shape, x.dtype), "the ranks are out of step"
        x.copy_(sent)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.copy_(self.exchange("all_reduce", x).sum(dim=0))

    def all_gather(self, x: Tensor) -> Tensor:
        return self.exchange("all_gather", x).flatten(0, 1)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.exchange("reduce_scatter", x).sum(dim=0).chunk(self.size)[self.rank]

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()


def plan_for(folder: str | Path, **flags: Any) -> Plan:
    """Plan a checkpoint, by default for the CPU, or fail with the refusal.

    `flags` are those of `core serve` by their full names, such as `tp_size=2` for `--tp-size 2` or `--tp 2`.
    """
    settings = make_settings({"model_path": str(folder), "device": "cpu", "max_total_tokens": 512} | flags, {})
    planning = run_planner(settings, discover(), to_serve=True)
    assert planning.plan, to_text(planning)
    return planning.plan


def on_every_rank(plan: Plan, work: Callable[[Any, Ranks], _Result]) -> list[_Result]:
    """Build each rank's engine loop in a thread of its own, and return each rank's `work(loop, ranks)`."""
    turn, everyone = Lock(), list(range(plan.layout.replica_ranks))
    shared: dict[tuple[int, int], _Shared] = {}

    def groups_of(rank: int) -> Ranks:
        formed = count()

        def own_group(partition: list[list[int]], backend: str = "") -> Group:
            members = next(each for each in partition if rank in each)
            group = shared.setdefault((next(formed), members[0]), _Shared.among(len(members)))
            return ThreadGroup(members.index(rank), group, turn)

        return form_groups(plan.layout, own_group([everyone]), own_group)

    def run(own: Ranks) -> _Result:
        try:
            with turn:
                return work((build_pooling if plan.model.pooling else build)(plan, own), own)
        except BaseException:
            for each in shared.values():
                each.abort()
            raise

    with ThreadPoolExecutor(len(everyone)) as pool:
        futures = [pool.submit(run, own) for own in list(map(groups_of, everyone))]
    # Raise the error of the rank that failed, rather than that of a rank that was waiting for it.
    for future in sorted(futures, key=lambda each: isinstance(each.exception(), BrokenBarrierError)):
        future.result()
    return [future.result() for future in futures]


def generate(plan: Plan, prompts: Sequence[list[int] | Prompt], params: SamplingParams) -> list[Output]:
    """Complete prompts of token ids under a plan of any TP, PP, EP and DP-attention sizes, with a thread for each rank.

    The prompts go to the DP-attention groups in turn. Fails unless all the ranks of a group give the same output.
    """
    attention_tp, groups = plan.layout.attention_tp, plan.layout.attention_dp

    def work(loop: EngineLoop, ranks: Ranks) -> list[Output]:
        frontend = Frontend(plan, TextSettings(skip_tokenizer_init=True))
        own = [each if isinstance(each, Prompt) else Prompt(each) for each in prompts[ranks.dp_group.rank :: groups]]
        generations = [frontend.start(each, params) for each in own]
        for generation in generations:
            loop.add(generation.request)
        while not ranks.cpu_group.all_gather(torch.tensor([loop.idle])).all():
            if output := loop.step():
                for number in output.tokens.keys() | output.details.keys():
                    generations[number].add(output.tokens.get(number, []), output.details.get(number))
        return [generation.take() for generation in generations]

    outputs = on_every_rank(plan, work)
    firsts = (rank % plan.layout.tp // attention_tp * attention_tp for rank in range(len(outputs)))
    assert all(own == outputs[first] for first, own in zip(firsts, outputs, strict=True)), "ranks disagree"
    return [outputs[index % groups * attention_tp][index // groups] for index in range(len(prompts))]


def embed(plan: Plan, inputs: Sequence[list[int]]) -> Vectors:
    """Embed lists of token ids under a plan of any TP size. Fails unless all the ranks give the same vectors."""
    frontend = Frontend(plan, TextSettings(skip_tokenizer_init=True)).embedding
    requests = frontend.embed(inputs)

    def work(loop: PoolingLoop, ranks: Ranks) -> list[bytes]:
        details = {}
        for request in requests:
            loop.add(request)
        while not loop.idle:
            details |= output.details if (output := loop.step()) else {}
        return [details[each.id].embedding for each in requests]

    first, *others = on_every_rank(plan, work)
    assert all(each == first for each in others), "ranks disagree"
    return frontend.vectors(first)
