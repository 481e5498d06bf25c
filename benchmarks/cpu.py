"""Compare concurrent requests to `core serve` on the CPU with transformers' batched `generate`, both in float32."""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from serving import Server, serving
from transformers import AutoModelForCausalLM

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 128, 64


def with_core(server: Server, prompts: list[list[int]]) -> list[list[int]]:
    def complete(prompt: list[int]) -> list[int]:
        sampling = {"temperature": 0, "max_new_tokens": OUTPUT_TOKENS, "ignore_eos": True}
        reply = server.post("/generate", {"input_ids": prompt, "sampling_params": sampling})
        return json.loads(reply)["output_ids"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(complete, prompts))


def with_transformers(model: torch.nn.Module, prompts: list[list[int]]) -> list[list[int]]:
    tokens = torch.tensor(prompts)
    settings = {"do_sample": False, "max_new_tokens": OUTPUT_TOKENS, "eos_token_id": None}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[:, PROMPT_TOKENS:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up; the median counts")
    arguments = parser.parse_args()

    model, rng = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32), random.Random(0)
    rates: dict[str, list[float]] = {"core": [], "transformers": []}
    agreeing = 0
    with serving(arguments.model, "--device=cpu", "--dtype=float32") as server:
        for _ in range(arguments.rounds + 1):
            # New prompts in every round, so that the prefix cache plays no part.
            prompts = [rng.choices(range(model.config.vocab_size), k=PROMPT_TOKENS) for _ in range(REQUESTS)]
            outputs = []
            for name, run, subject in (("core", with_core, server), ("transformers", with_transformers, model)):
                start = time.perf_counter()
                outputs.append(run(subject, prompts))
                rates[name].append(REQUESTS * OUTPUT_TOKENS / (time.perf_counter() - start))
            agreeing += sum(ours == theirs for ours, theirs in zip(*outputs, strict=True))
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    for name, rate in medians.items():
        print(f"{name:14}{rate:8.1f} output tokens/s")
    print(f"{'ratio':14}{medians['core'] / medians['transformers']:8.2f}")
    print(f"{agreeing} of {REQUESTS * (arguments.rounds + 1)} replies were identical")


if __name__ == "__main__":
    main()
