"""Time single requests with and without speculative decoding, on a reply that copies its prompt and one that cannot."""

import argparse
import time

from core import Engine, Output, SamplingParams

CODE = """def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
TASKS = {
    "editing": f"Repeat this function, with `values` renamed to `samples`:\n\n```python\n{CODE}```",
    "writing": "Describe a harbour at dawn.",
}


def fastest(engine: Engine, task: str, rounds: int) -> tuple[float, Output]:
    """Run a task `rounds` times. Return the best output tokens per second, and the last output."""
    seconds = []
    for _ in range(rounds):
        engine.flush_cache()
        start = time.perf_counter()
        (output,) = engine.generate([[{"role": "user", "content": task}]], SamplingParams(temperature=0, max_tokens=64))
        seconds.append(time.perf_counter() - start)
    return output.completion_tokens / min(seconds), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--algorithm", default="NGRAM")
    parser.add_argument("--draft")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = {"context_length": 1024, "max_total_tokens": 4096}
    plain = Engine(args.model, **sizes)
    speculative = Engine(
        args.model, **sizes, speculative_algorithm=args.algorithm, speculative_draft_model_path=args.draft
    )
    for name, task in TASKS.items():
        (before, expected), (after, output) = (fastest(each, task, args.rounds) for each in (plain, speculative))
        accepted = 1 + output.accepted_draft_tokens / max(output.decode_steps, 1)
        same = "the same text" if output.text == expected.text else "another text"
        speeds = f"{before:.1f} to {after:.1f} tokens/s, {after / before:.2f} x"
        print(f"{name}: {speeds}; accept length {accepted:.2f}; {same}")


if __name__ == "__main__":
    main()
