"""`Settings`, the options of `core serve` and `core plan`, with their types and help texts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


@dataclass(frozen=True, slots=True, init=False)
class Help:
    """A setting's `--help` text, and any other spellings of its flag."""

    text: str
    aliases: tuple[str, ...]

    def __init__(self, text: str, *aliases: str) -> None:
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "aliases", aliases)


class Settings(Struct, frozen=True, kw_only=True):
    """The options that an operator requests. Each field is a flag, named as in SGLang.

    A value of None leaves the choice to the planner.
    """

    model_path: Annotated[str, Help("the model, as a local folder or a Hugging Face hub id", "--model")]
    revision: Annotated[str | None, Help("the hub branch, tag or commit")] = None
    download_dir: Annotated[str | None, Help("where hub downloads are kept")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], Help("how to load weights; dummy makes random ones from the config")
    ] = "auto"
    model_impl: Annotated[
        Literal["auto", "sglang", "transformers"],
        Help("whose model code runs; sglang is core's own, and auto falls back to transformers' if core has none"),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "float", "float16", "half", "bfloat16"],
        Help("the dtype of weights and activations; auto is float32 on a CPU and the checkpoint's on a GPU"),
    ] = "auto"
    quantization: Annotated[
        str | None, Help("the checkpoint's weight format; fp8 quantizes an unquantized one as it loads")
    ] = None
    json_model_override_args: Annotated[
        dict[str, Any], Help("a JSON object of config.json fields to replace, such as rope_scaling")
    ] = field(default_factory=dict)
    context_length: Annotated[
        Count | None, Help("the maximum tokens in a request; by default the model's limit, or as many as fit")
    ] = None
    is_embedding: Annotated[
        bool, Help("serve a decoder's embeddings instead of generating; an encoder such as BERT implies it")
    ] = False
    trust_remote_code: Annotated[bool, Help("accepted and ignored; a checkpoint's own code is never run")] = False
    tokenizer_path: Annotated[str | None, Help("the tokenizer's folder or hub id; by default the model's")] = None
    skip_tokenizer_init: Annotated[bool, Help("take and return token ids only")] = False

    host: Annotated[str, Help("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), Help("the port to listen on; 0 takes any free port")] = 30000
    served_model_name: Annotated[str | None, Help("the model's name in the API; by default its path")] = None
    metrics_port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Help("also serve /metrics on this port, with no key; 0 takes any free port"),
    ] = None
    cors_allowed_origins: Annotated[
        tuple[str, ...], Help("the origins of web pages that may call the server, such as https://example.com, or *")
    ] = ()
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Help("how much to log; debug logs every request")
    ] = "info"
    log_format: Annotated[Literal["text", "json"], Help("how to write the log; json is one object a line")] = "text"
    log_requests: Annotated[bool, Help("log each request's prompt, parameters and outcome")] = False
    incremental_streaming_output: Annotated[
        bool, Help("each event of a /generate stream holds only what is new", "--stream-output")
    ] = False
    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0, le=2**31 - 1)] | None,
        Help("the maximum number of waiting requests, beyond which the reply is 503; by default unlimited"),
    ] = None
    response_store_mb: Annotated[
        int, Meta(ge=0, le=2**31 - 1), Help("the MiB of responses kept for previous_response_id; 0 keeps none")
    ] = 256
    max_connections: Annotated[
        Annotated[int, Meta(ge=1, le=2**31 - 1)] | None,
        Help("the maximum number of connections, beyond which the reply is 503; by default 65,536, if files allow"),
    ] = None
    request_read_timeout: Annotated[
        float, Meta(gt=0, le=10**9), Help("seconds that a client gets for a request's headers, or a pause in its body")
    ] = 30.0
    allow_auto_truncate: Annotated[
        bool, Help("fit a request to the context by lowering its max_tokens, and then by cutting off its prompt's end")
    ] = False
    return_original_logprob: Annotated[
        bool, Help("/generate reports logprobs from before the temperature, as the other routes do")
    ] = False
    enable_priority_scheduling: Annotated[bool, Help("serve requests of higher `priority` first")] = False
    schedule_low_priority_values_first: Annotated[bool, Help("a lower `priority` is more urgent, as in vLLM")] = False
    default_priority_value: Annotated[
        Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)] | None,
        Help("the priority of a request that gives none; by default it comes after all others"),
    ] = None
    priority_scheduling_preemption_threshold: Annotated[
        int, Meta(ge=0, le=2**63 - 1), Help("a waiting request preempts those that it outranks by more than this")
    ] = 10
    disable_priority_preemption: Annotated[bool, Help("never preempt a request to admit a more urgent one")] = False
    watchdog_timeout: Annotated[
        float, Meta(ge=2, le=10**9), Help("exit if the engine sends nothing for this many seconds")
    ] = 300.0
    drain_timeout: Annotated[
        float, Meta(ge=0, le=10**9), Help("seconds that open requests get to finish after SIGTERM")
    ] = 25.0

    device: Annotated[
        Literal["auto", "cpu", "cuda"], Help("the device to run on; auto takes a GPU if there is one")
    ] = "auto"
    base_gpu_id: Annotated[int, Meta(ge=0), Help("the first of the visible GPUs to use")] = 0
    gpu_id_step: Annotated[
        int, Meta(ge=0), Help("the step between the GPU ids of consecutive ranks; 0 puts all ranks on one GPU")
    ] = 1
    tp_size: Annotated[Count, Help("the number of tensor-parallel ranks", "--tensor-parallel-size", "--tp")] = 1
    pp_size: Annotated[
        Count,
        Help(
            "the number of pipeline stages, each with its own layers and --tp-size ranks",
            "--pipeline-parallel-size",
            "--pp",
        ),
    ] = 1
    dp_size: Annotated[
        Count, Help("the number of data-parallel replicas, served behind one port", "--data-parallel-size", "--dp")
    ] = 1
    attn_dp_size: Annotated[
        Count,
        Help(
            "the number of DP-attention groups, which take separate requests and share the experts",
            "--attention-data-parallel-size",
        ),
    ] = 1
    enable_dp_attention: Annotated[bool, Help("read --dp-size as --attn-dp-size")] = False
    ep_size: Annotated[
        Count,
        Help(
            "the expert-parallel size: how many groups of ranks the experts are divided among",
            "--expert-parallel-size",
            "--ep",
        ),
    ] = 1
    nnodes: Annotated[Count, Help("the number of hosts that the ranks are spread over")] = 1
    node_rank: Annotated[int, Meta(ge=0), Help("this host's index among the nodes; node 0 serves HTTP")] = 0
    dist_init_addr: Annotated[
        str | None, Help("HOST:PORT of node 0, for the nodes' rendezvous", "--nccl-init-addr")
    ] = None
    dist_timeout: Annotated[Count, Help("seconds to wait for the other nodes or ranks")] = 600
    dist_backend: Annotated[
        Literal["auto", "gloo", "nccl"], Help("the library for collectives; auto is NCCL on GPUs and Gloo on a CPU")
    ] = "auto"

    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"], Help("serve as one half of a prefill/decode pair, behind a router")
    ] = "null"
    disaggregation_transfer_backend: Annotated[
        str, Help("pin how KV moves between the workers; auto is nixl if that is installed, and otherwise tcp")
    ] = "auto"
    disaggregation_bootstrap_port: Annotated[
        int, Meta(ge=0, le=65535), Help("the port at which decode workers reach a prefill worker; 0 takes any free one")
    ] = 8998
    disaggregation_timeout: Annotated[
        float, Meta(ge=2, le=10**6), Help("seconds after which a silent or absent worker fails a request with a 503")
    ] = 10.0

    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Help("the maximum fraction of a GPU's memory for weights and KV cache"),
    ] = None
    max_total_tokens: Annotated[Count | None, Help("the size of the KV pool, in tokens")] = None
    max_running_requests: Annotated[
        Count | None, Help("the maximum number of running requests; by default 256 on a GPU and 32 on a CPU")
    ] = None
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None,
        Help("the maximum prompt tokens in one step; -1 allows a whole context"),
    ] = None
    page_size: Annotated[Count | None, Help("the number of tokens in a KV cache page")] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "bf16", "bfloat16", "float16", "float32", "fp8_e4m3"],
        Help("the dtype of the KV cache; auto is the same as --dtype"),
    ] = "auto"
    swa_full_tokens_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Help("tokens in the sliding-window (SWA) KV pool, as a fraction of those in the full-attention pool"),
    ] = None
    disable_hybrid_swa_memory: Annotated[
        bool, Help("keep every KV page of sliding-window layers, as for full attention")
    ] = False
    max_mamba_cache_size: Annotated[
        Count | None, Help("the number of slots of recurrent state, for running requests and prefix cache snapshots")
    ] = None
    mamba_full_memory_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=10**6)] | None,
        Help("the memory for recurrent state, as a multiple of that for KV; by default 0.9"),
    ] = None
    mamba_track_interval: Annotated[
        Count, Help("the tokens between snapshots of a reply's recurrent state, which the next turn can reuse")
    ] = 256
    enable_multimodal: Annotated[bool, Help("load the vision and audio encoders")] = False
    mm_process_config: Annotated[
        dict[str, Any], Help("a JSON object whose image.min_pixels and image.max_pixels bound an image's size")
    ] = field(default_factory=dict)
    disable_radix_cache: Annotated[bool, Help("do not reuse the prefixes of earlier requests")] = False
    enable_hierarchical_cache: Annotated[
        bool, Help("keep prefixes in host memory too, and load them back on a hit", "--enable-hicache")
    ] = False
    hicache_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1000)] | None,
        Help("the host tier's size, as a multiple of the device's caches; by default 2"),
    ] = None
    hicache_size: Annotated[
        float, Meta(ge=0, le=10**5), Help("the host tier's size for each rank, in GB; 0 leaves it to --hicache-ratio")
    ] = 0.0
    hicache_write_policy: Annotated[
        Literal["write_through", "write_through_selective", "write_back"],
        Help("copy a prefix to the host when its request ends, or with write_back only when it nears eviction"),
    ] = "write_through"
    disable_overlap_schedule: Annotated[bool, Help("do not schedule the next step while the current one runs")] = False
    disable_cuda_graph: Annotated[
        bool, Help("use no CUDA graphs, for decode or prefill", "--disable-decode-cuda-graph")
    ] = False
    cuda_graph_max_bs: Annotated[
        Count | None, Help("the largest decode batch to capture in a CUDA graph", "--cuda-graph-max-bs-decode")
    ] = None
    random_seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, Help("the sampling seed for requests that give none")
    ] = None
    enable_deterministic_inference: Annotated[
        bool, Help("give a greedy or seeded request the same tokens and logprobs, bit for bit, in any batch")
    ] = False

    enable_memory_saver: Annotated[
        bool, Help("let a trainer release and resume the memory of the weights and the KV cache")
    ] = False
    enable_weights_cpu_backup: Annotated[
        bool, Help("keep released weights in host memory, so that resuming needs no update")
    ] = False
    weight_version: Annotated[str, Help("the label that replies carry until an update changes it")] = "default"
    enable_lora: Annotated[bool, Help("serve LoRA adapters; --lora-paths implies this")] = False
    lora_paths: Annotated[
        tuple[str, ...],
        Help("adapters to load: each PATH, NAME=PATH, or a JSON object of lora_name, lora_path and pinned"),
    ] = ()
    lora_target_modules: Annotated[
        tuple[str, ...],
        Help("the modules that adapters may change, such as q_proj, or all; by default those of --lora-paths, or all"),
    ] = ()
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Help("the largest rank of an adapter; by default the largest of --lora-paths, or 64"),
    ] = None
    max_loras_per_batch: Annotated[
        int, Meta(ge=1, le=1024), Help("the adapters that the device holds, and one step mixes", "--max-device-loras")
    ] = 8
    max_loaded_loras: Annotated[
        Count | None, Help("the most adapters in host memory; by default unlimited", "--max-host-loras")
    ] = None
    lora_backend: Annotated[str, Help("pin the LoRA backend")] = "auto"

    attention_backend: Annotated[str, Help("pin the attention backend; `core plugins` lists the names")] = "auto"
    prefill_attention_backend: Annotated[str, Help("pin the attention backend for prefill only")] = "auto"
    decode_attention_backend: Annotated[str, Help("pin the attention backend for decode and verify only")] = "auto"
    gemm_backend: Annotated[str, Help("pin the GEMM backend, for the linear layers whose weight formats it offers")] = (
        "auto"
    )
    fp8_gemm_backend: Annotated[str, Help("pin the GEMM backend for FP8 linear layers only")] = "auto"
    fp4_gemm_backend: Annotated[str, Help("pin the GEMM backend for NVFP4 linear layers only")] = "auto"
    moe_runner_backend: Annotated[str, Help("pin the MoE backend")] = "auto"
    moe_a2a_backend: Annotated[
        str, Help("send tokens to their experts' ranks all-to-all, with this backend or auto; none gathers them")
    ] = "none"
    linear_attn_backend: Annotated[str, Help("pin the recurrent backend of Gated DeltaNet layers")] = "auto"
    linear_attn_prefill_backend: Annotated[str, Help("pin the Gated DeltaNet backend for prefill only")] = "auto"
    linear_attn_decode_backend: Annotated[str, Help("pin the Gated DeltaNet backend for decode and verify only")] = (
        "auto"
    )
    linear_attn_verify_backend: Annotated[str, Help("pin the Gated DeltaNet backend for verify only")] = "auto"
    mamba_backend: Annotated[str, Help("pin the recurrent backend of Mamba-2 layers")] = "auto"
    mamba_ssm_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Help("the dtype of recurrent layers' state; 16 bits halve its memory, and round it at every step"),
    ] = "float32"
    exclude_backend: Annotated[
        tuple[str, ...], Help("never choose the backend KIND:NAME automatically; repeatable")
    ] = ()
    tuning_table: Annotated[str | None, Help("the file of kernel tiles that `core tune` writes")] = None

    speculative_algorithm: Annotated[
        str | None, Help("turn on speculative decoding: NGRAM, EAGLE, NEXTN, EAGLE3 or DFLASH")
    ] = None
    speculative_draft_model_path: Annotated[
        str | None,
        Help("the draft model's folder or hub id; by default the target's own MTP layer", "--speculative-draft-model"),
    ] = None
    speculative_num_steps: Annotated[
        Count | None, Help("the number of draft steps before each verification; by default 3")
    ] = None
    speculative_eagle_topk: Annotated[
        Count, Help("the number of draft tokens that branch from each token; above 1 they form a tree")
    ] = 1
    speculative_num_draft_tokens: Annotated[
        Count | None, Help("tokens verified at once, including the last accepted one; for a chain, the steps plus one")
    ] = None
    speculative_dflash_block_size: Annotated[
        Count | None, Help("DFLASH's name for --speculative-num-draft-tokens; by default the draft's block_size")
    ] = None
    speculative_draft_length: Annotated[
        Literal["auto", "adaptive", "fixed"],
        Help("adaptive shortens or skips drafts while they cost time; auto is adaptive on a GPU and fixed on a CPU"),
    ] = "auto"
    speculative_token_map: Annotated[
        str | None, Help("a torch.save file of token ids, to which an EAGLE or MTP draft limits its LM head")
    ] = None
    speculative_draft_attention_backend: Annotated[str, Help("pin the draft model's attention backend")] = "auto"
    speculative_moe_runner_backend: Annotated[str, Help("pin the draft model's MoE backend")] = "auto"
    speculative_moe_a2a_backend: Annotated[
        str, Help("the draft model's all-to-all backend, or none; auto follows --moe-a2a-backend")
    ] = "auto"

    tool_call_parser: Annotated[str, Help("the model's tool-call format; auto detects it from the chat template")] = (
        "auto"
    )
    chat_template: Annotated[str | None, Help("a Jinja file to use in place of the model's template")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Help("a JSON object of chat template variables, which a request's own override")
    ] = field(default_factory=dict)
    sampling_defaults: Annotated[
        Literal["model", "openai"],
        Help("where default sampling parameters come from; model reads generation_config.json"),
    ] = "model"
    reasoning_parser: Annotated[str, Help("the model's reasoning format; auto detects it from the chat template")] = (
        "auto"
    )

    expect: Annotated[
        str | None, Help("refuse to differ in backends or layout from this saved output of `core plan --json`")
    ] = None
    gpu: Annotated[str | None, Help("plan for this kind of GPU instead of this host; `all` compares them")] = None
    env_report: Annotated[
        str | None, Help("plan for the host in this output of `core env` or `python -m sglang.check_env`")
    ] = None
    assume: Annotated[tuple[str, ...], Help("plan as if DIST==VERSION were installed; repeatable")] = ()

    options: dict[str, str] = field(default_factory=dict)
    """The values given for flags that plugins declare, by flag name."""

    @property
    def serves_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def copies_kv(self) -> str | None:
        """The name of a setting that has KV pages copied off the device, or None if there is none."""
        return next(iter(given_settings(self, ["enable_hierarchical_cache", "disaggregation_mode"])), None)


DEFAULT_SWA_RATIO = 0.25
"""The `swa_full_tokens_ratio` if none is given. The planner may lower this one, but never one that is given."""
PLAN_ONLY = frozenset({"gpu", "env_report", "assume"})
"""The settings that describe a hypothetical host, which `core plan` accepts and `core serve` does not."""
PRIORITY_SETTINGS = (
    "schedule_low_priority_values_first",
    "default_priority_value",
    "priority_scheduling_preemption_threshold",
    "disable_priority_preemption",
)
"""The settings that apply only with `enable_priority_scheduling`."""
LORA_SETTINGS = (
    "lora_paths",
    "lora_target_modules",
    "max_lora_rank",
    "max_loras_per_batch",
    "max_loaded_loras",
    "lora_backend",
)
"""The settings that apply only with LoRA."""
HICACHE_SETTINGS = ("hicache_ratio", "hicache_size", "hicache_write_policy")
"""The settings that apply only with `enable_hierarchical_cache`."""
DISAGGREGATION_SETTINGS = ("disaggregation_transfer_backend", "disaggregation_bootstrap_port", "disaggregation_timeout")
"""The settings that apply only with `disaggregation_mode`."""
LIST_SETTINGS = ("lora_paths", "lora_target_modules", "cors_allowed_origins")
"""The settings whose flag takes several values at once."""


@dataclass(frozen=True, slots=True)
class SettingInfo:
    """The type, default and help of one field of `Settings`."""

    type: Any
    default: Any
    help: Help

    @property
    def choices(self) -> tuple[str, ...]:
        bare = get_args(self.type)[0]
        return get_args(bare) if get_origin(bare) is Literal else ()


@cache
def setting_infos() -> Mapping[str, SettingInfo]:
    """Describe every field of `Settings` that is a flag, by field name."""
    infos = {}
    for each in msgspec.structs.fields(Settings):
        if each.name != "options":
            default = each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory()
            infos[each.name] = SettingInfo(each.type, default, each.type.__metadata__[-1])
    return infos


def given_settings(settings: Settings, names: Iterable[str]) -> list[str]:
    """Return those of `names` whose settings differ from their defaults."""
    return [name for name in names if getattr(settings, name) != setting_infos()[name].default]
