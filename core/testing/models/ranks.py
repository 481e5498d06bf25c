# mypy: ignore-errors
"""Ranks as threads of the test's own process, which start in no time. Everything but the transport is real."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError

import torch

from core.engine.worker.build import build
from core.layers.groups import Group, Ranks
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.registry import discover
from core.planning.settings import make_settings
from core.text.frontend import Frontend, Prompt, TextSettings

PATIENCE_S = 120


class ThreadGroup(Group):
    def __init__(self, rank, barrier, board):
        self.rank, self.size, self.barrier, self.board = rank, len(board), barrier, board

    def exchange(self, kind, x):
        self.board[self.rank] = kind, x.clone()
        self.barrier.wait()
        posts = list(self.board)
        self.barrier.wait()
        assert {(each, tensor.shape) for each, tensor in posts} == {(kind, x.shape)}, "the ranks are out of step"
        return torch.stack([tensor for _, tensor in posts])

    def all_reduce(self, x):
        return x.copy_(self.exchange("all_reduce", x).sum(dim=0))

    def all_gather(self, x):
        return self.exchange("all_gather", x).flatten(0, 1)

    def reduce_scatter(self, x):
        return self.exchange("reduce_scatter", x).sum(dim=0).chunk(self.size)[self.rank]


def _groups(count, size):
    shared = [(Barrier(size, timeout=PATIENCE_S), [None] * size) for _ in range(count)]
    return [[ThreadGroup(rank, *each) for rank in range(size)] for each in shared]


def plan_for(folder, **flags):
    settings = make_settings({"model_path": str(folder), "device": "cpu", "max_total_tokens": 512} | flags, {})
    planning = run_planner(settings, discover(), to_serve=True)
    assert planning.plan, to_text(planning)
    return planning.plan


def on_every_rank(plan, work):
    """Each rank's `work(loop, ranks)`."""
    ways, count = plan.layout.attention_tp, plan.layout.attention_dp
    (cpu_group,), attention, dp_group = _groups(1, plan.layout.tp), _groups(count, ways), _groups(ways, count)

    def run(rank):
        group, place = divmod(rank, ways)
        own = Ranks(cpu_group[rank], attention[group][place], dp_group[place][group], attention[group][place])
        try:
            return work(build(plan, own), own)
        except Exception:
            for members in (cpu_group, *attention, *dp_group):
                members[0].barrier.abort()
            raise

    with ThreadPoolExecutor(plan.layout.tp) as pool:
        futures = [pool.submit(run, rank) for rank in range(plan.layout.tp)]
    futures_by_blame = sorted(futures, key=lambda each: isinstance(each.exception(), BrokenBarrierError))
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]


def generate(plan, prompts, params):
    """Prompts go to the attention groups in turn. Each rank must come to the same output as its group's first."""
    ways, count = plan.layout.attention_tp, plan.layout.attention_dp

    def work(loop, ranks):
        frontend = Frontend(plan, TextSettings(skip_tokenizer_init=True))
        own = [each if isinstance(each, Prompt) else Prompt(each) for each in prompts[ranks.dp_group.rank :: count]]
        generations = [frontend.start(each, params) for each in own]
        for generation in generations:
            loop.add(generation.request)
        while not ranks.cpu_group.all_gather(torch.tensor([loop.idle])).all():
            if output := loop.step():
                for number in output.tokens.keys() | output.details.keys():
                    generations[number].add(output.tokens.get(number, []), output.details.get(number))
        return [generation.take() for generation in generations]

    outputs = on_every_rank(plan, work)
    assert all(own == outputs[rank - rank % ways] for rank, own in enumerate(outputs))
    return [outputs[index % count * ways][index // count] for index in range(len(prompts))]
