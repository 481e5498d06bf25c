import asyncio
from types import SimpleNamespace

import httpx
import pytest

from core.errors import RequestError
from core.messages import ControlReply, Flush
from core.server.client.controls import Controls
from core.server.protocols.access import AdminAccess, admin_router
from core.server.protocols.app import make_app


@pytest.mark.parametrize(
    ("api_key", "admin_key", "address", "headers", "status"),
    [
        (None, None, "127.0.0.1", {}, 200),
        (None, None, "::1", {}, 200),
        (None, None, "0.0.0.0", {}, 403),
        (None, None, "127.0.0.1", {"x-forwarded-for": "192.0.2.1"}, 403),
        (None, None, "127.0.0.1", {"origin": "https://example.com"}, 403),
        ("user", None, "127.0.0.1", {"x-api-key": "user"}, 403),
        ("user", "root", "127.0.0.1", {"x-api-key": "user"}, 401),
        ("user", "root", "0.0.0.0", {"authorization": "Bearer root"}, 200),
        (None, "root", "127.0.0.1", {}, 401),
        (None, "root", "0.0.0.0", {"x-api-key": "root"}, 200),
    ],
)
def test_who_may_call_an_admin_route(api_key, admin_key, address, headers, status):
    async def call():
        app = make_app(asyncio.Future(), api_key, 0, admin=AdminAccess(admin_key, bool(api_key), address))
        (router := admin_router()).add_api_route("/change", lambda: None)
        app.include_router(router)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await client.get("/change", headers=headers)

    assert asyncio.run(call()).status_code == status


def test_a_control_message_fails_if_any_replica_refuses_it_or_the_engine_dies():
    async def scenario():
        sent = []
        engine = SimpleNamespace(send=lambda replica, commands: sent.extend(commands))
        controls = Controls(engine, SimpleNamespace(replicas=2, attention_dp=1))
        first, second = (asyncio.create_task(controls.run(Flush())) for _ in range(2))
        await asyncio.sleep(0)
        controls.deliver(ControlReply(sent[0].id))
        controls.deliver(ControlReply(sent[2].id))
        controls.deliver(ControlReply(sent[1].id, error="no room"))
        with pytest.raises(RequestError, match="no room"):
            await first
        assert not second.done()
        controls.fail(RequestError("died", status=503))
        with pytest.raises(RequestError, match="died"):
            await second

    asyncio.run(scenario())
