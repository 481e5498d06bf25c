"""Sends a workload's requests to a server, within the workload's concurrency limit."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import aiohttp
import msgspec

from core.bench.replies import Reply, ReplyError, ReplyReader, error_message
from core.bench.workload import Workload
from core.errors import CoreError, UsageError

_ROUTES = {"completions": "/completions", "chat": "/chat/completions"}
_WARM_UP_TOKENS = 8
_MAX_ERROR_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Target:
    """The server to send requests to."""

    url: str
    """The server's URL. The scheme, `/v1` and a route are all optional."""
    model: str | None = None
    """The model to request. By default, the first that the server lists."""
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600
    """A request fails if the server sends nothing for this many seconds."""

    @property
    def base(self) -> str:
        """The normalized base URL, such as `http://HOST:PORT/v1`. Raises `UsageError` if `url` is invalid."""
        url = self.url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            is_valid = False
        if "@" in url or not is_valid:  # The error does not quote the URL, which may hold a password.
            raise UsageError("the URL must be like http://HOST:PORT or https://HOST/v1; a key goes in --api-key")
        path = parts.path.rstrip("/").removesuffix(_ROUTES["chat"]).removesuffix(_ROUTES["completions"])
        return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


@dataclass(frozen=True, slots=True)
class Run:
    """The raw results of one benchmark run: its duration, its replies, and its failures counted by cause."""

    model: str
    seconds: float
    replies: list[Reply]
    failures: Counter[str]


def run(target: Target, workload: Workload, seed: str, *, warm_up: bool = True) -> Run:
    """Send a workload to a server, after an optional warm-up, and return the raw results.

    The warm-up is one wave of requests with different prompts and short outputs. If the workload has a rate, the wave
    is at most one second's worth of requests.
    """
    return asyncio.run(_run(target, workload, seed, warm_up))


def open_session(target: Target) -> aiohttp.ClientSession:
    """Return a session that sends JSON with the target's key, on any number of connections."""
    key = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        # Ignore cookies: a load balancer's session cookie would send every request to one replica.
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=key | {"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(sock_connect=target.timeout, sock_read=target.timeout),
    )


async def _run(target: Target, workload: Workload, seed: str, warm_up: bool) -> Run:
    async with open_session(target) as session:
        model, url = target.model or await first_model(session, target.base), target.base + _ROUTES[workload.api]
        if warm_up:
            wave = min(workload.requests, workload.concurrency, math.ceil(workload.rate or workload.requests))
            few = min(workload.output_tokens[1], _WARM_UP_TOKENS)
            short = replace(workload, requests=wave, output_tokens=(few, few), rate=None)
            if not (trial := await _send_all(session, url, short, model, f"warm-up {seed}")).replies:
                raise CoreError(f"no request to {url} succeeded: {trial.failures.most_common(1)[0][0]}")
        return await _send_all(session, url, workload, model, seed)


async def first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", allow_redirects=False) as response:
            await require_success(response)
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, ReplyError) as error:
        raise CoreError(f"cannot ask {base} for its models: {cause_of(error)}") from None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise CoreError(f"{base}/models lists no model; name one with --model") from None


async def _send_all(session: aiohttp.ClientSession, url: str, workload: Workload, model: str, seed: str) -> Run:
    encoded = [(each.arrival, msgspec.json.encode(each.body)) for each in workload.draw(model, seed)]
    replies, failures, start = list[Reply](), Counter[str](), time.perf_counter()

    async def send_in_turn(unsent: Iterator[tuple[float, bytes]]) -> None:
        for arrival, body in unsent:
            await asyncio.sleep(start + arrival - time.perf_counter())
            # At a fixed rate, latency counts from the scheduled arrival, so it includes any wait for a free connection.
            began = start + arrival if workload.rate else time.perf_counter()
            try:
                replies.append(await _stream(session, url, body, began))
            except (aiohttp.ClientError, ReplyError) as error:
                failures[cause_of(error)] += 1

    await asyncio.gather(*map(send_in_turn, [iter(encoded)] * min(workload.concurrency, workload.requests)))
    return Run(model, time.perf_counter() - start, replies, failures)


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes, began: float) -> Reply:
    reader = ReplyReader()
    async with session.post(url, data=body, allow_redirects=False) as response:
        await require_success(response)
        async for content in response.content.iter_any():
            reader.feed(content, time.perf_counter() - began)
    return reader.reply()


async def require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ReplyError(f"HTTP {response.status}: {error_message(await response.content.read(_MAX_ERROR_BYTES))}")


def cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the server was silent for longer than --timeout"
    return error_message((str(error) or type(error).__name__).encode())
