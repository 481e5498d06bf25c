import asyncio

from core.errors import RequestError
from core.server.client.detached import to_completion


def test_a_change_outlives_its_caller_and_its_refusal_is_logged_without_a_traceback(caplog):
    async def scenario():
        has_left, has_ended = asyncio.Event(), asyncio.Event()

        async def change():
            await has_left.wait()
            has_ended.set()
            raise RequestError("no room")

        caller = asyncio.create_task(to_completion(change()))
        await asyncio.sleep(0)
        caller.cancel()
        await asyncio.wait([caller])
        has_left.set()
        await asyncio.wait_for(has_ended.wait(), 60)

    asyncio.run(scenario())
    assert caplog.messages == ["A call failed after its client had left: no room"] and "Traceback" not in caplog.text
