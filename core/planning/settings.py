"""What an operator asks for. Each field is a flag, under SGLang's name for it."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from core.errors import UsageError
from core.planning.wording import suggestion

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


@dataclass(frozen=True, slots=True, init=False)
class Help:
    text: str
    aliases: tuple[str, ...]

    def __init__(self, text: str, *aliases: str) -> None:
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "aliases", aliases)


class Settings(Struct, frozen=True, kw_only=True):
    """None leaves a choice to the planner."""

    model_path: Annotated[str, Help("a folder or a Hugging Face hub id", "--model")]
    revision: Annotated[str | None, Help("the hub branch, tag or commit")] = None
    download_dir: Annotated[str | None, Help("where hub downloads are kept")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], Help("dummy makes random weights from the config alone")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "float16", "half", "bfloat16"],
        Help("of weights and activations; auto is float32 on a CPU and the checkpoint's on a GPU"),
    ] = "auto"
    quantization: Annotated[
        str | None, Help("the checkpoint's weight format; fp8 quantizes an unquantized one as it loads")
    ] = None
    json_model_override_args: Annotated[
        dict[str, Any], Help("a JSON object of config.json fields to replace, such as rope_scaling")
    ] = field(default_factory=dict)
    context_length: Annotated[
        Count | None, Help("most tokens in a request; by default the model's limit, or as many as fit")
    ] = None
    trust_remote_code: Annotated[bool, Help("accepted; a checkpoint's own code is never run")] = False
    tokenizer_path: Annotated[str | None, Help("a folder or hub id; by default the model's")] = None
    skip_tokenizer_init: Annotated[bool, Help("take and return token ids only")] = False

    host: Annotated[str, Help("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), Help("0 takes any free port")] = 30000
    served_model_name: Annotated[str | None, Help("the model's name in the API; by default its path")] = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Help("debug logs every request")] = "info"
    log_requests: Annotated[bool, Help("log each request's prompt, parameters and outcome")] = False
    incremental_streaming_output: Annotated[
        bool, Help("each event of a /generate stream holds only what is new", "--stream-output")
    ] = False
    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0, le=2**31 - 1)] | None,
        Help("requests that may wait; one more gets a 503. By default there is no limit"),
    ] = None
    watchdog_timeout: Annotated[
        float, Meta(ge=2, le=10**9), Help("seconds of silence from the engine, after which the server exits")
    ] = 300.0
    drain_timeout: Annotated[
        float, Meta(ge=0, le=10**9), Help("seconds that open requests get to finish after SIGTERM")
    ] = 25.0

    device: Annotated[Literal["auto", "cpu", "cuda"], Help("auto takes a GPU if there is one")] = "auto"
    base_gpu_id: Annotated[int, Meta(ge=0), Help("the first of the visible GPUs to use")] = 0
    gpu_id_step: Annotated[int, Meta(ge=0), Help("from one rank's GPU to the next's; 0 shares one")] = 1
    tp_size: Annotated[Count, Help("tensor-parallel ranks", "--tensor-parallel-size", "--tp")] = 1
    dp_size: Annotated[Count, Help("whole replicas, behind one port", "--data-parallel-size", "--dp")] = 1
    attn_dp_size: Annotated[
        Count,
        Help("groups of ranks that take requests of their own and share the experts", "--attention-data-parallel-size"),
    ] = 1
    enable_dp_attention: Annotated[bool, Help("read --dp-size as --attn-dp-size")] = False
    ep_size: Annotated[
        Count, Help("groups of ranks that each hold some of the experts", "--expert-parallel-size", "--ep")
    ] = 1
    nnodes: Annotated[Count, Help("hosts that the ranks are spread over")] = 1
    node_rank: Annotated[int, Meta(ge=0), Help("which of them this is; node 0 answers HTTP")] = 0
    dist_init_addr: Annotated[str | None, Help("HOST:PORT of node 0, where the nodes meet", "--nccl-init-addr")] = None
    dist_timeout: Annotated[Count, Help("seconds to wait for the other nodes or ranks")] = 600
    dist_backend: Annotated[Literal["auto", "gloo", "nccl"], Help("auto is NCCL on GPUs and Gloo on a CPU")] = "auto"

    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None, Help("the most of a GPU's memory for weights and KV cache")
    ] = None
    max_total_tokens: Annotated[Count | None, Help("the size of the KV pool")] = None
    max_running_requests: Annotated[Count | None, Help("by default 256 on a GPU and 32 on a CPU")] = None
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None,
        Help("most prompt tokens in one step; -1 for a whole context"),
    ] = None
    page_size: Annotated[Count | None, Help("tokens in a KV page")] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "bf16", "bfloat16", "float16", "float32", "fp8_e4m3"], Help("auto is the same as --dtype")
    ] = "auto"
    swa_full_tokens_ratio: Annotated[
        float, Meta(gt=0, le=1), Help("the size of the sliding layers' KV pool, as a share of the full layers'")
    ] = 0.25
    disable_hybrid_swa_memory: Annotated[bool, Help("keep all of a sliding layer's pages, as a full layer's")] = False
    enable_multimodal: Annotated[bool, Help("load the image and audio towers")] = False
    disable_radix_cache: Annotated[bool, Help("do not reuse the prefixes of earlier requests")] = False
    disable_overlap_schedule: Annotated[bool, Help("prepare no step while another runs")] = False
    disable_cuda_graph: Annotated[bool, Help("launch kernels one by one", "--disable-decode-cuda-graph")] = False
    cuda_graph_max_bs: Annotated[
        Count | None, Help("the largest decode batch to capture", "--cuda-graph-max-bs-decode")
    ] = None
    random_seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, Help("for requests that bring no seed of their own")
    ] = None

    attention_backend: Annotated[str, Help("pin attention; `core plugins` lists the names")] = "auto"
    prefill_attention_backend: Annotated[str, Help("pin attention for prefill only")] = "auto"
    decode_attention_backend: Annotated[str, Help("pin attention for decode and verify only")] = "auto"
    gemm_backend: Annotated[str, Help("pin the linear layers whose formats the backend offers")] = "auto"
    fp8_gemm_backend: Annotated[str, Help("pin the FP8 linear layers only")] = "auto"
    fp4_gemm_backend: Annotated[str, Help("pin the NVFP4 linear layers only")] = "auto"
    moe_runner_backend: Annotated[str, Help("pin the MoE layers")] = "auto"
    exclude_backend: Annotated[tuple[str, ...], Help("keep auto from taking KIND:NAME; repeatable")] = ()
    tuning_table: Annotated[str | None, Help("the file of kernel tiles that `core tune` writes")] = None

    speculative_algorithm: Annotated[str | None, Help("guess tokens ahead: NGRAM, EAGLE, NEXTN or EAGLE3")] = None
    speculative_draft_model_path: Annotated[
        str | None, Help("a folder or hub id; by default the target's own MTP layer", "--speculative-draft-model")
    ] = None
    speculative_num_steps: Annotated[Count | None, Help("how far ahead to guess; by default 3")] = None
    speculative_eagle_topk: Annotated[Count, Help("guesses after each token; above 1 they form a tree")] = 1
    speculative_num_draft_tokens: Annotated[
        Count | None, Help("tokens verified at once, the last real one included; for a chain, one more than the steps")
    ] = None
    speculative_draft_attention_backend: Annotated[str, Help("pin the draft's attention")] = "auto"
    speculative_moe_runner_backend: Annotated[str, Help("pin the draft's MoE layers")] = "auto"

    tool_call_parser: Annotated[str, Help("how the model writes tool calls; auto tells from its chat template")] = (
        "auto"
    )
    chat_template: Annotated[str | None, Help("a Jinja file to use in place of the model's template")] = None
    sampling_defaults: Annotated[
        Literal["model", "openai"], Help("model takes what a request leaves out from generation_config.json")
    ] = "model"
    reasoning_parser: Annotated[str, Help("how it marks its reasoning; auto tells from its chat template")] = "auto"

    expect: Annotated[str | None, Help("refuse any stack but the one in this file, from `core plan --json`")] = None
    gpu: Annotated[str | None, Help("plan for this kind of GPU instead of this host; `all` compares them")] = None
    env_report: Annotated[
        str | None, Help("plan for the host in this output of `core env` or `python -m sglang.check_env`")
    ] = None
    assume: Annotated[tuple[str, ...], Help("plan as if DIST==VERSION were installed; repeatable")] = ()

    options: dict[str, str] = field(default_factory=dict)
    """The backends' own flags, where given."""


PLAN_ONLY = frozenset({"gpu", "env_report", "assume"})
_TOKEN_COUNTS = ("context_length", "max_total_tokens", "chunked_prefill_size")
_FRACTIONS = ("mem_fraction_static", "swa_full_tokens_ratio", "drain_timeout")
_NUMBERS = {"int": ("a whole number", "4096"), "float": ("a number", "0.85")}
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


@dataclass(frozen=True, slots=True)
class CommandFlag:
    """No setting, so that it reaches no report: it is secret, or says how to read or show the rest."""

    value: str | None
    help: str
    to_serve: bool = True


KEY_VARIABLE = "CORE_API_KEY"
COMMAND_FLAGS = {
    "api_key": CommandFlag("KEY", f"the bearer token that clients must send; `ps` does not show {KEY_VARIABLE}"),
    "config": CommandFlag("FILE", "read flags from this YAML file"),
    "command": CommandFlag("TEXT", "read flags from a pasted SGLang launch line; - reads it from stdin", False),
    "explain": CommandFlag(None, "show every candidate for every site, and why it lost"),
    "diff": CommandFlag("FILE", "show what has changed since this output of --json", False),
    "json": CommandFlag(None, "print the report as JSON", False),
}


@dataclass(frozen=True, slots=True)
class SettingInfo:
    type: Any
    default: Any
    help: Help

    @property
    def choices(self) -> tuple[str, ...]:
        bare = get_args(self.type)[0]
        return get_args(bare) if get_origin(bare) is Literal else ()


@cache
def setting_infos() -> Mapping[str, SettingInfo]:
    infos = {}
    for each in msgspec.structs.fields(Settings):
        if each.name != "options":
            default = each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory()
            infos[each.name] = SettingInfo(each.type, default, each.type.__metadata__[-1])
    return infos


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def core_flags() -> list[str]:
    settings = [each for name, info in setting_infos().items() for each in (flag(name), *info.help.aliases)]
    return [*settings, *map(flag, COMMAND_FLAGS)]


def make_settings(values: Mapping[str, Any], options: Mapping[str, str], hint: str = "") -> Settings:
    """Check and convert values, given as Python objects or as text. `hint` ends the error for an unknown name."""
    infos = setting_infos()
    converted, complaints = {}, []
    for name, value in values.items():
        if name not in infos:
            raise UsageError(f"there is no setting {name}{suggestion(name, infos)}{hint}")
        if isinstance(value, str) and re.search(r"://[^/\s]*@", value):
            raise UsageError(f"{flag(name)} takes no URL, and this one holds credentials")
        try:
            converted[name] = _convert(name, value, infos[name])
        except (ValueError, RecursionError) as error:
            complaints.append(f"{flag(name)} cannot be {value!r}: {error}")
    if complaints:
        raise UsageError("; ".join(complaints))
    return Settings(**converted, options=dict(options))


def _convert(name: str, value: Any, info: SettingInfo) -> Any:
    if isinstance(value, str):
        if info.choices and (value := value.lower()) not in info.choices:
            raise ValueError(f"it takes {', '.join(info.choices)}{suggestion(value, info.choices)}")
        if isinstance(info.default, dict):
            value = msgspec.json.decode(value)
        elif name in _TOKEN_COUNTS:
            value = _without_suffix(value)
        elif name == "dist_init_addr":
            value = _host_and_port(value)
        elif name in _FRACTIONS and value.startswith("."):
            value = f"0{value}"
    try:
        converted = msgspec.convert(value, info.type, strict=False)
    except msgspec.ValidationError as error:
        if not (number := re.match(r"Expected `(int|float)[^`]*`( [<>]=? \S+)?", str(error))):
            raise
        wanted, example = _NUMBERS[number[1]]
        raise ValueError(f"it takes {wanted}{number[2] or f', written as in {example}'}") from error
    if name == "chunked_prefill_size" and converted == 0:
        raise ValueError("-1 takes a whole context in one step")
    return converted


def _without_suffix(text: str) -> int | str:
    text = re.sub(r"(?<=\d)_(?=\d)", "", text)  # Python and YAML both read 100_000.
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([a-zA-Z]+)", text.strip())):
        return text
    if parts[2] not in _SUFFIXES:
        raise ValueError("a size may end in k, M or G, for powers of 1000, or in Ki, Mi or Gi, for powers of 1024")
    return int(Decimal(parts[1]) * _SUFFIXES[parts[2]])


def _host_and_port(given: str) -> str:
    address = given.strip().removeprefix("tcp://")
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("it takes HOST:PORT")
    return address


def given_settings(settings: Settings, names: Iterable[str]) -> list[str]:
    """Those of these that are not at their defaults."""
    return [name for name in names if getattr(settings, name) != setting_infos()[name].default]


def to_arguments(settings: Settings, spelt_out: Collection[str] = ()) -> list[tuple[str, ...]]:
    """A command line that parses back to these settings, flag by flag. Those `spelt_out` always appear."""
    arguments: list[tuple[str, ...]] = []
    values = {name: getattr(settings, name) for name in setting_infos()}
    given = {name: v for name, v in values.items() if v != setting_infos()[name].default or name in spelt_out}
    for name, value in (given | settings.options).items():
        if value is True:
            arguments.append((flag(name),))
            continue
        for item in value if isinstance(value, tuple) else [value]:
            text = msgspec.json.encode(item).decode() if isinstance(item, dict) else str(item)
            arguments.append((f"{flag(name)}={text}",) if text.startswith("-") else (flag(name), text))
    return arguments
