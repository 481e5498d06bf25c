"""Train a small model with policy gradients, while a core server generates the rollouts.

The model learns to answer in words that contain the letter e. After each step the trainer broadcasts its weights over a
process group, and checks that the server's logprobs are its own. Start the server first:

    core serve HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --context-length 256
    python examples/policy_gradient.py

With `--backend nccl`, the trainer needs a GPU that the server does not use, and `--tolerance 0.5` for BF16.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch
from torch import Tensor, distributed
from torch.distributed import distributed_c10d
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["Describe the sea.", "What is a tree?", "Why do we sleep?", "Name a good meal."]
GROUP = "policy"


def reward(text: str) -> float:
    words = text.split()
    return sum("e" in word for word in words) / max(len(words), 1)


class Server:
    """The server's routes, and the process group over which it takes weights."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url = url.rstrip("/")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._opener = build_opener(ProxyHandler({}))
        self._caller = ThreadPoolExecutor(1)  # The server replies only once this process has done its part.
        self.info = self._call("/server_info", None)

    def _call(self, route: str, body: bytes | None) -> Any:
        try:
            with self._opener.open(Request(self._url + route, body, self._headers), timeout=600) as response:
                return json.load(response)
        except HTTPError as error:
            raise SystemExit(f"{route}: {error.read().decode()}") from None

    def post(self, route: str, **body: Any) -> Any:
        return self._call(route, json.dumps(body).encode())

    def connect(self, address: str, port: int, backend: str) -> None:
        """Form a group of this process, as rank 0, and all the server's ranks. It is not torch's default group."""
        size = 1 + self.info["tp_size"] * (1 if self.info["enable_dp_attention"] else self.info["dp_size"])
        where = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        joined = self._caller.submit(
            self.post, "/init_weights_update_group", **where, group_name=GROUP, backend=backend
        )
        timeout = timedelta(minutes=2)
        store = distributed.PrefixStore(GROUP, distributed.TCPStore(address, port, size, True, timeout))
        self._group, _ = distributed_c10d._new_process_group_helper(size, 0, [], backend, store, GROUP, timeout=timeout)
        distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        joined.result()

    def update(self, tensors: dict[str, Tensor], version: str) -> None:
        listed = {
            "names": list(tensors),
            "dtypes": [str(each.dtype) for each in tensors.values()],
            "shapes": [each.shape for each in tensors.values()],
        }
        route = "/update_weights_from_distributed"
        updated = self._caller.submit(self.post, route, **listed, group_name=GROUP, weight_version=version)
        for tensor in tensors.values():
            distributed.broadcast(tensor.detach(), group=self._group, group_src=0)
        updated.result()

    def disconnect(self) -> None:
        self.post("/destroy_weights_update_group", group_name=GROUP)
        distributed.destroy_process_group(self._group)


def reply_logprobs(model: Any, prompt: list[int], replies: list[list[int]]) -> list[Tensor]:
    """Return the trainer's logprob of each token of each reply."""
    longest = max(map(len, replies))
    tokens = torch.tensor([prompt + each + [0] * (longest - len(each)) for each in replies], device=model.device)
    logits = model(tokens, logits_to_keep=longest + 1).logits[:, :-1]
    chosen = logits.float().log_softmax(-1).gather(2, tokens[:, len(prompt) :, None])[..., 0]
    return [row[: len(each)] for row, each in zip(chosen, replies, strict=True)]


def largest_gap(ours: list[Tensor], theirs: list[list[Any]]) -> float:
    """Compare the trainer's logprobs with the server's entries, each of which is `[logprob, token, text]`."""
    pairs = (pair for own, other in zip(ours, theirs, strict=True) for pair in zip(own.tolist(), other, strict=True))
    return max(abs(value - entry[0]) for value, entry in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--admin-api-key")
    parser.add_argument("--master-address", default="127.0.0.1", help="this host, as the server reaches it")
    parser.add_argument("--master-port", type=int, default=29600)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8, help="replies to each step's question")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="the largest gap in a logprob to accept")
    args = parser.parse_args()

    server = Server(args.url, args.admin_api_key)
    tokenizer = AutoTokenizer.from_pretrained(path := server.info["model_path"])
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model.to("cuda" if args.backend == "nccl" else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
    server.connect(args.master_address, args.master_port, args.backend)
    server.update(dict(model.named_parameters()), "0")

    for step in range(1, args.steps + 1):
        chat = [{"role": "user", "content": QUESTIONS[step % len(QUESTIONS)]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        sampling = {"n": args.samples, "max_new_tokens": args.tokens, "sampling_seed": step * args.samples}
        rollouts = server.post("/generate", input_ids=[prompt], sampling_params=sampling, return_logprob=True)
        replies = [each["output_ids"] for each in rollouts]
        sampled = [each["meta_info"]["output_token_logprobs"] for each in rollouts]

        # REINFORCE, with the mean reward of the question's replies as the baseline.
        rewards = torch.tensor([reward(each["text"]) for each in rollouts], device=model.device)
        before = reply_logprobs(model, prompt, replies)
        (-(rewards - rewards.mean()) * torch.stack([each.mean() for each in before])).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        server.update(dict(model.named_parameters()), str(step))

        scored = server.post(
            "/generate",
            input_ids=[prompt + each for each in replies],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=len(prompt),
        )
        with torch.no_grad():
            after = reply_logprobs(model, prompt, replies)
        rescored = [each["meta_info"]["input_token_logprobs"] for each in scored]
        gaps = largest_gap(before, sampled), largest_gap(after, rescored)
        print(
            f"weight_version {scored[0]['meta_info']['weight_version']}: mean reward {rewards.mean():.2f}; "
            f"the step moved logprobs by up to {largest_gap(after, sampled):.2f}; "
            f"server and trainer differ by {gaps[0]:.1e} before it and {gaps[1]:.1e} after it",
            flush=True,
        )
        if max(gaps) > args.tolerance:
            raise SystemExit("the server's logprobs are not the trainer's")
    server.disconnect()


if __name__ == "__main__":
    main()
