import asyncio
import socket
import time

from core.server import nodes
from tests.support.ranks import plan_for


def test_a_node_whose_http_loop_is_busy_is_not_taken_for_dead(tiny, monkeypatch):
    monkeypatch.setattr(nodes, "_HEARTBEAT_S", 0.05)
    monkeypatch.setattr(nodes, "_SILENCE_S", 2)
    with socket.create_server(("127.0.0.1", 0)) as finder:
        flags = {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{finder.getsockname()[1]}"}
    plans = [plan_for(tiny("qwen3")[0], **flags, node_rank=rank) for rank in range(2)]

    async def run():
        async with nodes.linked(plans[0]) as first, nodes.linked(plans[1]) as second:
            meeting, _ = await asyncio.gather(first.meet(), second.meet())
            socket.socket(fileno=meeting.listener).close()
            watchers = [asyncio.create_task(each.watch()) for each in (first, second)]
            time.sleep(3)
            alarmed, _ = await asyncio.wait(watchers, timeout=0.5)
            for watcher in watchers:
                watcher.cancel()
            return alarmed

    assert not asyncio.run(run())
