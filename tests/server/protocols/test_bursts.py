import asyncio
from collections import Counter

from core.server.protocols.bursts import PaceBursts


def test_a_large_burst_starts_in_order_and_leaves_turns_for_other_work():
    started, turn = {}, 0

    async def route(scope, *_):
        started[scope["number"]] = turn

    async def burst():
        nonlocal turn
        app = PaceBursts(route)
        requests = asyncio.gather(*(app({"method": "POST", "number": each}, None, None) for each in range(1000)))
        while not requests.done():
            await asyncio.sleep(0)
            turn += 1

    asyncio.run(burst())
    first, *later = Counter(started.values()).values()
    assert list(started) == list(range(1000)) and (first, max(later)) == (128, 4)
