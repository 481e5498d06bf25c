import asyncio
import shutil
import socket
import time

from msgspec.structs import replace

from core.plan import Tuned
from core.server.launch import nodes
from core.server.launch.agreement import differences, shared_plan_fields
from core.testing.models import plan_for


def test_a_node_whose_http_loop_is_busy_is_not_taken_for_dead(tiny, monkeypatch):
    monkeypatch.setattr(nodes, "_HEARTBEAT_S", 0.05)
    monkeypatch.setattr(nodes, "_HEARTBEAT_TIMEOUT_S", 2)
    with socket.create_server(("127.0.0.1", 0)) as finder:
        flags = {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{finder.getsockname()[1]}"}
    plans = [plan_for(tiny("qwen3")[0], **flags, node_rank=rank) for rank in range(2)]

    async def run():
        async with nodes.linked(plans[0]) as first, nodes.linked(plans[1]) as second:
            rendezvous, _ = await asyncio.gather(first.rendezvous(), second.rendezvous())
            socket.socket(fileno=rendezvous.listener).close()
            watchers = [asyncio.create_task(each.watch()) for each in (first, second)]
            time.sleep(3)
            alarmed, _ = await asyncio.wait(watchers, timeout=0.5)
            for watcher in watchers:
                watcher.cancel()
            return alarmed

    assert not asyncio.run(run())


def test_nodes_may_differ_in_their_paths_and_memory_but_not_in_their_tuning(pair, tmp_path):
    flags, folder = (
        {"tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1", **pair("mtp").flags},
        pair("mtp").folder,
    )
    ours = plan_for(folder, **flags, random_seed=1)
    theirs = plan_for(shutil.copytree(folder, tmp_path / "copy"), **flags, node_rank=1)
    theirs = replace(theirs, memory=replace(theirs.memory, total=1), kv=replace(theirs.kv, tokens=1, max_tokens=1))
    assert differences(shared_plan_fields(ours), shared_plan_fields(theirs), 1) is None
    tuned = [shared_plan_fields(replace(ours, tuning=(Tuned("quant:triton", "8x8", tokens, {}),))) for tokens in (1, 2)]
    assert differences(*tuned, 1) == "node 1 differs from node 0: tuning[0].tokens is 2 there and 1 on node 0"
