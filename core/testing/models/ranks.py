"""Run a parallel plan with each rank as a thread of the test's process, which starts far faster than a process.

Everything but the transport of the collectives is real. The ranks take turns, so later ranks find the first one's
probes cached.
"""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch

from core.engine.worker.loop import EngineLoop
from core.engine.worker.pooling_loop import PoolingLoop
from core.engine.worker.rendezvous import form_groups
from core.engine.worker.startup.build import build, build_pooling
from core.layers.groups import Group, Ranks
from core.messages import Details
from core.messages.sampling_params import SamplingParams
from core.plan import Plan
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.testing.threads import ThreadGroup, Threads
from core.text.embedding import Vectors
from core.text.frontend import Frontend, Prompt, TextSettings
from core.text.generation import Output

_Result = TypeVar("_Result")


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
    threads, everyone = Threads(), list(range(plan.layout.replica_ranks))
    made: dict[tuple[int, int], list[ThreadGroup]] = {}

    def groups_of(rank: int) -> Ranks:
        formed = count()

        def own_group(partition: list[list[int]], backend: str = "") -> Group:
            members = next(each for each in partition if rank in each)
            if (key := (next(formed), members[0])) not in made:
                made[key] = threads.group(len(members))
            return made[key][members.index(rank)]

        return form_groups(plan.layout, own_group([everyone]), own_group)

    ranks, make = list(map(groups_of, everyone)), build_pooling if plan.model.pooling else build
    return threads.run(lambda rank: work(make(plan, ranks[rank]), ranks[rank]), len(everyone))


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
                    tokens, details = output.tokens.get(number, []), output.details.get(number)
                    generations[number].add(tokens, details, draft_tokens=output.draft_tokens)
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
        details: dict[int, Details] = {}
        for request in requests:
            loop.add(request)
        while not loop.idle:
            details |= output.details if (output := loop.step()) else {}
        return [details[each.id].embedding for each in requests]

    first, *others = on_every_rank(plan, work)
    assert all(each == first for each in others), "ranks disagree"
    return frontend.vectors(first)
