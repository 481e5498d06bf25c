"""Helpers for the HTTP benchmarks: a server to run against, and a tiny model for it to serve."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ALPHABET = "".join(map(chr, range(ord("!"), ord("p"))))
"""The tiny model has one token for each of these characters, plus EOS, so its text shows its tokens."""
PATIENCE_S = 120


def send(connection: HTTPConnection, route: str, body: Any) -> None:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", route, content, {"content-type": "application/json"})


def receive(connection: HTTPConnection) -> HTTPResponse:
    if (response := connection.getresponse()).status != 200:
        raise HTTPException(f"status {response.status}: {response.read(300)!r}")
    return response


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    log: Path

    def connect(self) -> HTTPConnection:
        return HTTPConnection(self.address, timeout=PATIENCE_S)

    def post(self, route: str, body: Any = b"") -> str:
        with closing(self.connect()) as connection:
            send(connection, route, body)
            return receive(connection).read().decode()

    def http_cpu_seconds(self) -> float:
        """Return the CPU time of the HTTP process so far."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_mib(self) -> dict[str, float]:
        """Return the resident memory of each of the server's processes, in MiB."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):
                pid, fields = int(path.parent.name), path.read_text().rpartition(")")[2].split()
                if self.pid in (pid, int(fields[1])):
                    name = "HTTP process" if pid == self.pid else f"engine process {pid}"
                    found[name] = int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        return found


@contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "core", "serve", str(model), "--port=0", *flags]
    with tempfile.NamedTemporaryFile("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (ready := re.search(r"Ready at http://(\S+),", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    sys.exit(log.read_text(errors="replace"))
                time.sleep(0.1)
            yield Server(ready[1], process.pid, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@contextmanager
def tiny_model(
    context: int, alphabet: Sequence[str] = ALPHABET, hybrid: bool = False, head_dim: int = 128
) -> Iterator[Path]:
    """Yield the folder of a two-layer Qwen3 with random weights, whose chat template just joins the messages.

    A `hybrid` model is a Qwen3.5 whose first layer is Gated DeltaNet. It forgets slowly, so that a lost state shows.
    """
    widths = {"hidden_size": 64, "intermediate_size": 96, "head_dim": head_dim, "vocab_size": len(alphabet) + 1}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    fields = {**widths, **counts, "max_position_embeddings": context, "eos_token_id": len(alphabet)}
    if hybrid:
        fields |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
        fields |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text" if hybrid else "qwen3", **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else -5.0 if "A_log" in name else 0.0, 0.15)
        tensor.copy_(tensor.bfloat16())  # Round to BF16, so that the weights are the same in every dtype.
    letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<|end|>", chat_template=template
    )
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield Path(folder)
