"""Gives each HTTP request an id, for its response and its log entries, and counts requests by route and status."""

import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.utils.logs import REQUEST_ID

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})
_OTHER = "other"
"""The label of any unknown path or method, so that clients cannot make the number of series grow."""
_DISCONNECTED = 499
"""nginx's status for a request whose client left before the response began."""


class Traffic:
    """The counts of HTTP requests, and the ASGI middleware that keeps them."""

    def __init__(self, routes: Iterable[BaseRoute]) -> None:
        known = [each for each in routes if isinstance(each, Route)]
        self._fixed = {each.path for each in known if not each.param_convertors}
        self._with_parameters = [each for each in known if each.param_convertors]
        self._requests: Counter[tuple[str, str]] = Counter()
        self._active: Counter[tuple[str, str]] = Counter()
        self._responses: Counter[tuple[str, str, str]] = Counter()

    def observe(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that each of its requests has an id and is counted."""

        async def observed(scope: Scope, receive: Receive, send: Send) -> None:
            request_id, status = _request_id(scope), _DISCONNECTED
            labels = self._endpoint(scope["path"]), scope["method"] if scope["method"] in _METHODS else _OTHER

            def send_with_id(message: Message) -> Awaitable[None]:  # No coroutine, since each chunk passes through.
                nonlocal status
                if message["type"] == "http.response.start":
                    status = message["status"]
                    message = {**message, "headers": [*message["headers"], (b"x-request-id", request_id.encode())]}
                return send(message)

            # It is never reset: the task ends with the request, after uvicorn has logged any exception from it.
            REQUEST_ID.set(request_id)
            self._requests[labels] += 1
            self._active[labels] += 1
            try:
                await app(scope, receive, send_with_id)
            finally:
                self._active[labels] -= 1
                self._responses[*labels, str(status)] += 1

        return observed

    def families(self, model_name: str) -> Iterator[Metric]:
        """Yield the counts as Prometheus metrics, with SGLang's names and labels, and the model's name."""
        labels = ["model_name", "endpoint", "method"]
        requests = CounterMetricFamily("sglang:http_requests", "HTTP requests that have arrived", labels=labels)
        active = GaugeMetricFamily("sglang:http_requests_active", "HTTP requests being answered", labels=labels)
        responses = CounterMetricFamily(
            "sglang:http_responses", "HTTP requests that have ended", labels=[*labels, "status_code"]
        )
        for key, count in self._requests.items():
            requests.add_metric([model_name, *key], count)
            active.add_metric([model_name, *key], self._active[key])
        for with_status, count in self._responses.items():
            responses.add_metric([model_name, *with_status], count)
        yield from (requests, active, responses)

    def _endpoint(self, path: str) -> str:
        """Return the route that a path belongs to. The router cannot say, since a request may be refused before it."""
        if path in self._fixed:
            return path
        return next((each.path_format for each in self._with_parameters if each.path_regex.match(path)), _OTHER)


def _request_id(scope: Scope) -> str:
    """Return the client's `X-Request-Id` if it is safe to log and to send back, and otherwise a new one."""
    given: bytes = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if _USABLE_ID.fullmatch(given) else secrets.token_hex(16)
