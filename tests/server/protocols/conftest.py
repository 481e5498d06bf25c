import pytest

from tests.support.scripted import KEY, write_scripted
from tests.support.server import Server


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    write_scripted(folder := tmp_path_factory.mktemp("scripted"))
    flags = f"--served-model-name tiny --api-key {KEY} --reasoning-parser qwen3 --log-requests --response-store-mb 1"
    with Server(folder, *flags.split(), "--max-running-requests", 2) as server:
        server.http.headers["x-api-key"] = KEY
        yield server.ready()


@pytest.fixture
def scripted(scripted_server):
    """A server that needs a key, and answers with the scripts of `tests.support.scripted`."""
    logged = len(scripted_server.log)
    yield scripted_server
    assert "Traceback" not in scripted_server.log[logged:]


@pytest.fixture
def failing_grammar():
    """The fields of a chat request whose grammar proves too complex after three tokens."""
    rules = {f"r{n}": f'"c" /d{{{n}}}/' for n in range(1, 3001)}
    lines = [f"start: /[ab]{{3}}/ ({'|'.join(rules)})", *(f"{name}: {rule}" for name, rule in rules.items())]
    return {"ebnf": "\n".join(lines), "chat_template_kwargs": {"lead": "</think>"}}
