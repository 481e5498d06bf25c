"""The subprocess in which `Compiler` tries grammars: `python -m core.grammar.trial SECONDS`.

It reads one line of JSON for each grammar, and replies with one. `SECONDS` is the time limit for each.
"""

import json
import re
import resource
import signal
import sys
import threading
from functools import cache
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from core.api.chat.lark import with_options
from core.grammar.matchers import first_matcher, make_tokenizer, problem_of
from core.grammar.schemas import Schema, adapt

# A smaller stack than any engine thread has, so that a grammar that compiles here cannot overflow there.
_STACK_BYTES = 2**20
# Disable token forcing, which would need the real tokenizer to find the canonical tokens of a text.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_JSON_RULE = re.compile(r"^(\w+: %json )(.*)$", re.MULTILINE)  # As `Rules.json` writes it.


@cache
def _tokenizer() -> llguidance.LLTokenizer:
    return make_tokenizer([*(bytes([byte]) for byte in range(256)), b"<end>"], special=[256], ends=[256])


def _compiles(schema: Schema) -> bool:
    return not problem_of(first_matcher(_tokenizer(), f"{_OPTIONS}start: %json {json.dumps(schema)}"))


def _adapted(schema: Schema) -> Schema:
    adapt(schema, _compiles)
    return schema


def _frame(source: str) -> str:
    return _OPTIONS + _JSON_RULE.sub(lambda rule: rule[1] + json.dumps(_adapted(json.loads(rule[2]))), source)


def _answer(kind: str, source: str) -> dict[str, Any]:
    if kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(source, 'd')}/"}
    if kind == "ebnf":
        return {"lark_grammar": any_to_lark(source)}
    if not isinstance(schema := json.loads(source), dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": _adapted(with_options(schema, lenient=False))}


def _serve(seconds: float) -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        frame, answer = json.loads(line)
        try:
            answers = [{"name": "answer", **_answer(*answer)}] if answer else []
            grammar = json.dumps({"grammars": [{"lark_grammar": _frame(frame)}, *answers]})
            problem = problem_of(first_matcher(_tokenizer(), grammar))
        except RecursionError:
            grammar, problem = "", "it is nested too deeply"
        except Exception as error:  # The EBNF converter raises plain `Exception`.
            grammar, problem = "", str(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps([grammar, problem]), flush=True)


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        # Ignore the process group's signals: this process exits when its stdin closes.
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[float(sys.argv[1])]).start()


if __name__ == "__main__":
    main()
