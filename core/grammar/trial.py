"""The process behind `Compiler`: `python -m core.grammar.trial SECONDS`, with a line of JSON for each grammar."""

import json
import resource
import signal
import sys
import threading
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from core.grammar.lark import with_options
from core.grammar.matchers import first_matcher, make_tokenizer, problem_of

# Less than any thread of the engine has, so that whatever survives here is safe there.
_STACK_BYTES = 2**20
# Forcing would need the real tokenizer, to find the canonical tokens for a stretch of text.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def _answer(kind: str, source: str) -> dict[str, Any]:
    if kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(source, 'd')}/"}
    if kind == "ebnf":
        return {"lark_grammar": any_to_lark(source)}
    if not isinstance(schema := json.loads(source), dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": with_options(schema, lenient=False)}


def _serve(seconds: float) -> None:
    tokenizer = make_tokenizer([*(bytes([byte]) for byte in range(256)), b"<end>"], special=[256], ends=[256])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        frame, answer = json.loads(line)
        try:
            answers = [{"name": "answer", **_answer(*answer)}] if answer else []
            grammar = json.dumps({"grammars": [{"lark_grammar": _OPTIONS + frame}, *answers]})
            problem = problem_of(first_matcher(tokenizer, grammar))
        except RecursionError:
            grammar, problem = "", "it is nested too deeply"
        except Exception as error:  # The converter of EBNF raises this very class.
            grammar, problem = "", str(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps([grammar, problem]), flush=True)


def main() -> None:
    for to_the_group in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(to_the_group, signal.SIG_IGN)  # It ends when its input closes.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[float(sys.argv[1])]).start()


if __name__ == "__main__":
    main()
