"""Compare core with transformers on cuts of models: a few layers at the real widths, with random weights.

Core samples continuations of long prompts, and transformers scores them in one pass. They agree if the mean gap between
those logprobs is at most twice the gap between that pass and transformers' own cached decoding. Core's speed at one
request is given as a share of the floor: the time that reading a token's weights and KV cache takes at the memory's
bandwidth. Nothing is downloaded. The models are in `cuts/`.
"""

import argparse
import gc
import json
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cuts
import torch
import transformers
from cuts import Config, Cut
from msgspec.structs import replace
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from core import Engine, SamplingParams
from core.plan import Plan
from core.planning.inputs.model.tensors import weight_bytes

SEQUENCES = 4
FILE_BYTES = 2**29
TIMED_PROMPT, TIMED_REPLY = 1024, 256


def random_model(cut: Cut, config: Config, device: str) -> Any:
    """Build the cut in transformers. The weights are scaled so that every block counts in the output."""
    model = cut.reference({key: value for key, value in config.items() if key != "quantization_config"}, device)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim <= 1:
            tensor.normal_(float(name.endswith("norm.weight")), 0.1)
        else:
            tensor.normal_(0, 1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5)
    cut.adjust(model.requires_grad_(False), config)
    return model.eval()


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write safetensors files and their index. Threads copy and save each file while the next one's are made."""

    def save(group: dict[str, Tensor], file: str) -> None:
        on_host = {name: each.contiguous().to("cpu", copy=True) for name, each in group.items()}
        save_file(on_host, folder / file, {"format": "pt"})

    index, group, size, saves = {}, {}, 0, []
    with ThreadPoolExecutor(8) as pool:
        for name, tensor in tensors:
            index[name], group[name], size = f"model-{len(saves):05}.safetensors", tensor, size + tensor.nbytes
            if size >= FILE_BYTES:
                saves.append(pool.submit(save, group, index[name]))
                group, size = {}, 0
        saves += [pool.submit(save, group, index[name])] if group else []
    for each in saves:
        each.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def write_tokenizer(vocabulary: int, folder: Path) -> None:
    """Write a tokenizer in which every id has some text, so that a server has something to stream for each."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"t{number}" for number in range(len(letters), vocabulary - 1)), "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(vocabulary), strict=True)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": pieces[-1]})
    )


def bytes_read(plan: Plan, length: int) -> int:
    """Return the bytes that decoding one token after `length` must read, with only its own experts and embeddings."""
    model, sliding = plan.model, plan.kv.sliding
    experts = tuple(
        replace(site, **{each: replace(getattr(site, each), experts=site.router.top_k) for each in ("gate_up", "down")})
        for site in model.experts
    )
    linears = tuple(replace(site, expanded=False) for site in model.linears)  # The floor is that of the stored format.
    # A table with a row for each token is read a row at a time, unless it is also the LM head.
    tied = {f"{site.matrix.parts[0].name}.weight" for site in model.linears}
    tensors = {
        name: each for name, each in model.tensors.items() if name in tied or each.shape[:1] != (model.vocab_size,)
    }
    formats = {site: plan.weights.formats[name] for site, name in plan.weights.site_formats.items()}
    cached = length * plan.kv.bytes_per_token + (
        min(length, sliding.window) * sliding.bytes_per_token if sliding else 0
    )
    return weight_bytes(replace(model, linears=linears, experts=experts, tensors=tensors), formats, plan.dtype) + cached


def seconds_per_token(engine: Engine, prompt: list[int], count: int) -> float:
    stream = engine.stream(prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
    left, started = count - len(next(stream).token_ids), time.perf_counter()
    for _ in stream:
        pass
    return (time.perf_counter() - started) / left


def sample(engine: Engine, prompts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Have core continue each prompt by `count` tokens. Returns those tokens and their logprobs."""
    params = [SamplingParams(max_tokens=count, ignore_eos=True, logprobs=0, seed=seed) for seed in range(SEQUENCES)]
    outputs = engine.generate(prompts.tolist(), params)
    logprobs = [[entry.value for entry in each.logprobs] for each in outputs]
    return prompts.new_tensor([each.token_ids for each in outputs]), torch.tensor(logprobs, device=prompts.device)


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def prefilled(model: Any, prompts: Tensor, tokens: Tensor) -> Tensor:
    """Return the tokens' logprobs from one pass of transformers over each whole sequence."""
    whole = torch.cat([prompts, tokens[:, :-1]], dim=1)
    logits = [model(each, use_cache=False, logits_to_keep=tokens.shape[1]).logits for each in whole.split(1)]
    return _logprobs(torch.cat(logits), tokens)


def decoded(model: Any, prompts: Tensor, tokens: Tensor) -> Tensor:
    """Return the tokens' logprobs from transformers' cached decoding of each sequence.

    The sequences run one at a time, because eager attention over the whole batch can take more than 70 GiB.
    """
    logits = []
    for prompt, following in zip(prompts.split(1), tokens[:, :-1].split(1), strict=True):
        cache = transformers.DynamicCache(config=model.config)
        steps = [
            model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
            for inputs in (prompt, *following.split(1, dim=1))
        ]
        logits.append(torch.cat(steps, dim=1))
    return _logprobs(torch.cat(logits), tokens)


class Comparison:
    """One cut's run, which prints its results as it goes."""

    def __init__(self, cut: Cut, tiny: bool, bandwidth: float) -> None:
        self._cut, self._bandwidth, self._started = cut, bandwidth, time.monotonic()
        self._config, self._device, self._count = (cut.tiny, "cpu", 32) if tiny else (cut.config, "cuda", 128)

    def run(self, folder: Path) -> bool:
        """Write the cut to `folder`, and return whether core agrees with transformers on it."""
        cut, config = self._cut, self._config
        model, vocabulary = random_model(cut, config, self._device), config.get("text_config", config)["vocab_size"]
        write_weights(cut.tensors(model, config), folder)
        write_tokenizer(vocabulary, folder)
        (folder / "config.json").write_text(json.dumps(config))
        self._say(f"wrote {sum(each.stat().st_size for each in folder.iterdir()) / 1e9:.2f} GB to {folder}")
        prompts = torch.randint(vocabulary, (SEQUENCES, cut.length(config) - self._count), device=self._device)
        _free_memory()
        tokens, ours = self._serve(folder, prompts)
        _free_memory()
        with torch.no_grad():
            return self._judge(model, prompts, tokens, ours)

    def _serve(self, folder: Path, prompts: Tensor) -> tuple[Tensor, Tensor]:
        length = prompts.shape[1] + self._count
        prompt, reply = (TIMED_PROMPT, TIMED_REPLY) if self._device == "cuda" else (prompts.shape[1], 8)
        context = max(length, prompt + reply) + 16
        limits = {"context_length": context, "max_total_tokens": 2 * SEQUENCES * context}
        limits |= {"max_running_requests": SEQUENCES, "chunked_prefill_size": length // 2}
        engine = Engine(folder, device=self._device, dtype="bfloat16", **limits | dict(self._cut.flags))
        plan, bound = engine.plan, sorted({f"{each.kind}:{each.backend}" for each in engine.plan.bindings})
        self._say(
            f"{', '.join(bound)}; graphs for {plan.graph_batch_sizes} and {len(plan.graph_token_counts)} prefills"
        )
        sampled = sample(engine, prompts, self._count)
        took = min(seconds_per_token(engine, torch.randint(300, (prompt,)).tolist(), reply) for _ in range(2))
        size = bytes_read(plan, prompt + reply // 2)
        floor = size / (self._bandwidth * 1e12)
        self._say(
            f"one request: {1e3 * took:.3f} ms a token; {size / 1e6:,.0f} MB at {self._bandwidth} TB/s"
            f" take {1e3 * floor:.3f} ms, a share of {floor / took:.0%}"
        )
        return sampled

    def _judge(self, model: Any, prompts: Tensor, tokens: Tensor, ours: Tensor) -> bool:
        reference, noticed = prefilled(model, prompts, tokens), float("inf")
        gap = self._gap("core's decode against transformers' prefill", ours, reference)
        own_gap = self._gap("transformers' decode against its prefill", decoded(model, prompts, tokens), reference)
        for name, fault in self._cut.faults.items():
            with fault(model):
                noticed = min(noticed, self._gap(f"transformers {name}", prefilled(model, prompts, tokens), reference))
        # The next two gaps say how much of the first is either side's own rounding.
        if self._device == "cpu" or _fits_in_float32(model):
            exact = prefilled(model.float(), prompts, tokens)
            error = self._gap("core's decode against transformers in float32", ours, exact)
            own_error = self._gap("transformers' prefill against itself in float32", reference, exact)
            if self._device == "cpu":  # A CPU sums in the same order at any batch size, so the own gap can be 0.
                gap, own_gap = error, own_error
            elif own_gap < own_error / 10:
                self._say("transformers rounds almost alike in decode and prefill, so its gap understates BF16's noise")
        self._say(f"core's gap is {gap:.4f}, and twice the reference's own is {2 * own_gap:.4f}")
        if noticed <= 2 * own_gap:
            self._say("that shows nothing, because a faulty reference would agree too")
        return gap <= 2 * own_gap < noticed

    def _gap(self, what: str, first: Tensor, second: Tensor) -> float:
        gaps = (first - second).abs()
        self._say(f"{what:<48} mean {gaps.mean():.4f}, median {gaps.median():.4f}, most {gaps.max():.4f}")
        return float(gaps.mean())

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {text}", flush=True)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _fits_in_float32(model: Any) -> bool:
    """Whether the GPU has room for the model's weights to double, and for eager attention's scores."""
    _free_memory()
    return bool(sum(each.nbytes for each in model.parameters()) + 20 * 2**30 < torch.cuda.mem_get_info()[0])


def main() -> int:
    names = [each.name for each in pkgutil.iter_modules(cuts.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=names)
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, at tiny widths")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each checkpoint in FOLDER/MODEL, to serve")
    parser.add_argument("--bandwidth", type=float, default=4.3, help="in TB/s; the default is what an H200 reaches")
    arguments, failed = parser.parse_args(), False
    for name in arguments.models:
        print(f"{name}: transformers {transformers.__version__}, torch {torch.__version__}", flush=True)
        with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as scratch:
            (folder := (arguments.keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
            try:
                cut = pkgutil.resolve_name(f"cuts.{name}:CUT")
                agrees = Comparison(cut, arguments.tiny, arguments.bandwidth).run(folder)
                print(f"{name}: core {'agrees' if agrees else 'DOES NOT agree'} with transformers", flush=True)
            except Exception:
                agrees = False
                traceback.print_exc()
        failed |= not agrees
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
