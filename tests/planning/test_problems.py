"""The index in `problems.py` of where each refusal is worded."""

import re
from pathlib import Path

from core.planning import problems

PLANNING = Path(problems.__file__).parent
ROOT = PLANNING.parents[1]


def test_the_index_names_every_module_that_words_a_refusal_and_no_missing_file():
    named = re.findall(r"`([\w/]+\.py)`", problems.__doc__)
    indexed = {(ROOT if name.startswith("core/") else PLANNING) / name for name in named}
    sources = [*PLANNING.rglob("*.py"), *(ROOT / "core/cli").glob("*.py")]
    refusing = {path for path in sources if re.search(r"\bProblem\(", path.read_text())}
    assert refusing and not refusing - indexed
    assert [path for path in indexed if not path.exists()] == []
