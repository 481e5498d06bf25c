"""Request ids, request counts, CORS and liveness, on an app whose model is still loading."""

import asyncio

import httpx
import pytest

from core.errors import UsageError
from core.planning.settings import make_settings
from core.server.protocols.access import AdminAccess
from core.server.protocols.app import make_app

PAGE = "https://app.example.com"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-request-id"}


class Loading:
    def __init__(self, key=None, origins=()):
        self.loop = asyncio.new_event_loop()
        admin = AdminAccess(None, bool(key), "127.0.0.1")
        self.app = make_app(self.loop.create_future(), key, 0, admin=admin, cors_origins=origins)
        self.app.add_api_route("/broken", lambda: 1 / 0)
        self.loop.close()

    def __call__(self, method, path, **headers):
        async def call():
            transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
                return await client.request(method, path, headers=headers)

        return asyncio.run(call())


def test_a_loading_server_is_live_but_not_ready():
    call = Loading("key")
    assert [call("GET", path).status_code for path in ("/live", "/liveness", "/ready")] == [200, 200, 503]
    assert call("HEAD", "/live").status_code == 200


def test_every_response_has_the_id_of_its_request_and_is_readable_by_an_allowed_page():
    call, key = Loading("key", [PAGE]), {"x-api-key": "key"}
    for path, headers, status in [("/live", {}, 200), ("/x", {}, 401), ("/x", key, 404), ("/broken", key, 500)]:
        response = call("GET", path, origin=PAGE, **headers, **{"x-request-id": "a-%s"})
        assert (response.status_code, response.headers["x-request-id"]) == (status, "a-%s")
        assert response.headers["access-control-allow-origin"] == PAGE
        assert response.headers["access-control-expose-headers"] == "x-request-id"
        assert response.headers.get("connection") == ("close" if status == 500 else None)


def test_a_missing_or_unsafe_id_is_replaced_by_a_new_one():
    call = Loading()
    given = [b"", b"", b"a b", b"\x1b[2J", b"\xff", b"x" * 129]
    made = {call("GET", "/live", **{"x-request-id": each}).headers["x-request-id"] for each in given}
    assert len(made) == len(given) and all(len(bytes.fromhex(each)) == 16 for each in made)


def test_requests_are_counted_by_route_and_status_in_a_bounded_number_of_series():
    call = Loading("key")
    for name in "ab":
        call("GET", f"/v1/models/org/{name}")
        call("GET", f"/v1/models/{name}", **{"x-api-key": "key"})
        call(f"BREW{name}", f"/{name}")
    *_, active, responses = call.app.state.traffic.families("tiny")
    assert {tuple(each.labels.values())[1:]: each.value for each in responses.samples} == {
        ("/v1/models/{name}", "GET", "401"): 2,
        ("/v1/models/{name}", "GET", "503"): 2,
        ("other", "other", "401"): 2,
    }
    assert [each.value for each in active.samples] == [0, 0]


@pytest.mark.parametrize(("origins", "allowed"), [((), None), ([f"{PAGE}.org"], None), ([PAGE], PAGE), (["*"], "*")])
def test_only_an_allowed_page_passes_the_preflight_which_needs_no_key(origins, allowed):
    call = Loading("key", origins)
    preflight = call("OPTIONS", "/v1/chat/completions", origin=PAGE, **PREFLIGHT)
    assert (preflight.status_code == 200) == bool(allowed)
    assert preflight.headers.get("access-control-allow-origin") == allowed
    assert call("POST", "/v1/chat/completions", origin=PAGE).status_code == 401


def test_an_allowed_page_still_cannot_call_an_admin_route_without_the_admin_key():
    call = Loading(None, ["*"])
    assert call("POST", "/load_lora_adapter", origin=PAGE).status_code == 403
    assert call("POST", "/load_lora_adapter").status_code != 403


def test_origins_are_spelt_as_browsers_send_them():
    def read(*origins):
        return make_settings({"model_path": "m", "cors_allowed_origins": origins}, {}).cors_allowed_origins

    assert read("HTTPS://A.com:443/", "http://[::1]:8080", "*") == ("https://a.com", "http://[::1]:8080", "*")
    for mistake in ("a.com", "https://a.com/chat", "https://*.a.com", "https://a.com,https://b.com", "null"):
        with pytest.raises(UsageError, match="--cors-allowed-origins"):
            read(mistake)
