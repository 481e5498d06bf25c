import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

from core.testing.models import write_checkpoint
from core.testing.models.families import EOS
from tests.support.server import CONTEXT, Server


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny model whose tokenizer prepends a BOS token, as most do, and whose sampling defaults are greedy."""
    folder = tmp_path_factory.mktemp("served")
    model = write_checkpoint(folder, "llama3.1", max_position_embeddings=CONTEXT)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"top_k": 1, "top_p": null}')
    return folder, model


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint[1]


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint[0])


@pytest.fixture(scope="session")
def shared_server(checkpoint):
    limits = ["--max-running-requests", 4, "--chunked-prefill-size", 32]
    with Server(checkpoint[0], "--served-model-name", "org/tiny", "--reasoning-parser", "qwen3", *limits) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    logged = len(shared_server.log)
    yield shared_server
    shared_server.http.post("/abort_request", json={"abort_all": True})
    assert "Traceback" not in shared_server.log[logged:]


@pytest.fixture
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="session")
def continuation(model):
    """transformers' greedy tokens after a prompt."""

    def tokens(prompt, count):
        inputs = torch.tensor([prompt])
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
        return model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0, len(prompt) :].tolist()

    return tokens


@pytest.fixture(scope="session")
def logprobs_of(model):
    """Row `i` is transformers' distribution of the token after `tokens[i]`."""
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
