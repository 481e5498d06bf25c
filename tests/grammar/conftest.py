import msgspec
import pytest

from core.chat.conversation import Conversation
from core.chat.dialect import Dialect
from core.chat.reply import Parsed
from core.chat.turn import next_turn
from core.grammar.compiler import Compiler
from tests.support.chat import TOOL_FORMATS
from tests.support.grammars import Language


@pytest.fixture(scope="module")
def compiler():
    return Compiler()


@pytest.fixture
def replies(compiler):
    """A factory that returns the replies that a request's grammar allows, and a way to parse one."""

    def make(name, prompt="", answer=None, **fields):
        conversation = msgspec.convert({"messages": [{"role": "user", "content": ""}], **fields}, Conversation)
        turn = next_turn(conversation, lambda *_: prompt, Dialect(name, "qwen3", TOOL_FORMATS[name], None, False))
        language = Language(compiler.compile(turn.constraint(answer)))
        return language, lambda text: Parsed.of(turn.parser().feed(text, final=True))

    return make
