"""The flags of SGLang 0.5 and 1.0, and a few older ones, that core does not have, and how each is treated.

A flag is refused if a server without it would answer differently, be less protected, or need other hardware. A flag
that affects only speed or logs is accepted with a note.

In the lists below, `name` is a switch and `name=` takes values. `name=a|b` takes values too, but `a` and `b` request
nothing and so are not refused. A `*` in a name is a wildcard.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class Group:
    """SGLang-only flags that share one explanation: `reason` is the text of their refusal or note."""

    reason: str
    refused: str = ""
    noted: str = ""
    protects: bool = False
    """Whether the flags secure the server, so that a fix that drops them must also stop listening on the network."""
    caveat: str = ""
    """What is no longer served once the refused flags are dropped, if that is more than a matter of speed."""


GROUPS = (
    Group(
        "core does not speak TLS; put a proxy that does in front of it",
        refused="ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-keyfile-password=",
        noted="enable-ssl-refresh",
        protects=True,
        caveat="connections are not encrypted",
    ),
    Group(
        "adapters come from --lora-paths and /load_lora_adapter, and the least recently used gives up its slot",
        refused="uno-lora-path=",
        noted="*lora-* *-loras",
        caveat="the adapter of --uno-lora-path is not served",
    ),
    Group(
        "a worker keeps its role and runs its own encoders, and its transfer backend chooses the network devices",
        refused="encoder-only language-only encoder-urls= enable-pdmux enable-pd-role-switch",
        noted="""disaggregation-* encoder-* optimistic-prefill-* num-reserved-decode-tokens= pdmux-config-path=
        sm-group-num= enable-adaptive-dispatch-to-encoder mooncake-ib-device=""",
        caveat="the server does not take the role that those flags gave it",
    ),
    Group(
        "--ep-size distributes the experts, and --moe-a2a-backend sends tokens to them all-to-all",
        refused="enable-deepep-moe enable-ep-moe",
    ),
    Group(
        "it tunes an all-to-all backend of SGLang's; torch has fixed shapes in decode and exact ones in prefill",
        noted="deepep-mode= deepep-* fuseep-mode= flashinfer-a2a-dispatch-type= *-waterfill",
    ),
    Group(
        "a batch runs whole, and its all-to-all exchanges do not overlap with computation",
        noted="enable-two-batch-overlap enable-single-batch-overlap tbo-token-distribution-threshold=",
    ),
    Group(
        "experts stay on the ranks that loaded them",
        refused="enable-eplb ep-num-redundant-experts=0 init-expert-location=trivial elastic-ep-backend=none",
        noted="""eplb-* elastic-ep-* ep-dispatch-algorithm= *expert-distribution-* expert-balancedness-report-mode=
        enable-elastic-expert-backup max-ep-size=""",
    ),
    Group(
        "a pipeline keeps one step in flight for each stage, and divides the decoding requests evenly among those",
        noted="pp-max-micro-batch-size= pp-async-batch-depth= enable-dynamic-chunking",
    ),
    Group(
        "core has no context parallelism",
        refused="""attn-cp-size=1 attention-context-parallel-size=1 dcp-size=1 decode-context-parallel-size=1
        enable-prefill-cp enable-*-context-parallel enable-kv-cache-sharding enable-dsa-cache-layer-split""",
        noted="cp-* dcp-* *prefill-cp-mode enable-cp-decode-attn-tp",
    ),
    Group(
        "experts are split by --tp-size and --ep-size alone",
        refused="moe-dp-size=1 moe-data-parallel-size=1 dwdp-size=1",
        noted="*-dwdp-size",
    ),
    Group(
        "dense layers, shared experts and the LM head are always sharded like attention",
        noted="""moe-dense-tp-size= enable-dp-lm-head lm-head-vp-size= enable-tp-lm-head-all-to-all
        shared-experts-tp-size= *-attn-tp *-attn-tp-* *layernorm-sp*""",
    ),
    Group(
        "the host tier always holds whole pages, which a kernel packs and the GPU's copy engines move",
        noted="hicache-io-backend= hicache-mem-layout=",
    ),
    Group(
        "the only tier below the device is host memory, for prefixes, with --enable-hierarchical-cache",
        refused="enable-lmcache enable-flexkv enable-hisparse enable-unified-cache-external-linker",
        noted="""hicache-* lmcache-config-file= flexkv-config-file= hisparse-config= unified-cache-*
        hierarchical-sparse-attention-extra-config= enable-linker-mla-dedup""",
    ),
    Group(
        "weights stay on the device, and are never offloaded",
        refused="cpu-offload-gb=0 offload-group-size=-1 kt-weight-path= enable-paged-experts",
        noted="offload-* kt-* paged-experts-* ple-offload-* enable-draft-weights-cpu-backup",
    ),
    Group(
        "core serves no multi-item scoring or diffusion models, and pools as the checkpoint says",
        refused="enable-mis dllm-algorithm= prefill-only-disable-kv-cache",
        noted="dllm-* disable-normalize-embedding",
        caveat="the model is not served in the mode that those flags asked for",
    ),
    Group(
        "core does not use a trainer's kernels; --enable-deterministic-inference makes its own batch-invariant",
        refused="rl-on-policy-target=",
        caveat="logprobs need not equal a trainer's",
    ),
    Group(
        "--dtype, --quantization and --kv-cache-dtype alone set precision, for the draft too",
        refused="""torchao-config= modelopt-quant= quantize-and-serve quantization-param-path= enable-fp32-lm-head
        speculative-draft-model-quantization=unquant speculative-draft-kv-cache-dtype=auto indexer-kv-cache-dtype=auto
        rl-quant-profile=""",
        noted="""modelopt-* enable-tf32-matmul enable-quant-communications *-fp4-indexer qsa-indexer-dtype=
        prefill-kv-cache-dequant-dtype= flashinfer-mxfp4-moe-precision=default""",
    ),
    Group(
        "core loads a plain checkpoint itself, and runs no hooks",
        caveat="the loader, hook or processor that those flags named does not run",
        refused="""custom-weight-loader= forward-hooks= enable-custom-logit-processor
        model-checksum= decrypted-config-file= decrypted-draft-config-file= training-free-loop= enable-watermark
        checkpoint-engine-wait-weights-before-ready delete-ckpt-after-loading""",
        noted="model-config-parser= watermark-*",
    ),
    Group(
        "a draft is read from its main revision, in the target's load format; for another, download it to a folder",
        refused="speculative-draft-model-revision=main speculative-draft-load-format=auto|safetensors",
    ),
    Group(
        "the HTTP API does not have this option",
        caveat="clients that rely on that option of the API will fail",
        refused="""grpc-mode grpc-port= fastapi-root-path=
        stream-response-default-include-usage enable-return-* return-input-ids return-output-ids
        enable-response-store enable-streaming-session tool-server= sidecar= completion-template=
        hf-chat-template-name= preferred-sampling-params= enable-strict-thinking""",
        noted="""grpc-* enable-http2 http2-* enable-http-worker-reuseport sidecar-args= return-hidden-states-mode=
        return-aux-hidden-state-layer-ids= file-storage-path= enable-prefill-weight-versions
        trust-request-chat-template gated-launch-port= engine-info-bootstrap-port= sampling-mask-max-tokens= asr-*""",
    ),
    Group("replies always count their cached tokens", noted="enable-cache-report"),
    Group("--watchdog-timeout is the only watchdog", noted="soft-watchdog-timeout="),
    Group("/metrics is always served", noted="enable-metrics"),
    Group("the load is logged every 10 s", noted="decode-log-interval="),
    Group(
        "core exports its own metrics only, and no traces or events",
        noted="""*-metrics *-metrics-* export-metrics-to-file* extra-metric-labels= bucket-*
        *-tokens-buckets collect-tokens-histogram enable-trace trace-modules= otlp-* kv-events-config=
        load-publish-endpoint= load-snapshot-publish-interval=""",
    ),
    Group(
        "--log-level and --log-requests say what is logged, and --log-format how",
        noted="""log-requests-level= log-requests-* log-level-http= log-schedule-decisions
        show-time-cost uvicorn-access-log-exclude-prefixes= enable-request-time-stats-logging
        crash-dump-folder= debug-* kv-canary* msprobe-dump-config= spec-trace-dir= enable-layerwise-nvtx-marker""",
    ),
    Group(
        "requests start by priority and arrival, and prompts share a step with decoding, up to --chunked-prefill-size",
        noted="""schedule-policy= schedule-conservativeness= max-prefill-tokens= enable-mixed-chunk *priority*
        prefill-max-requests= num-continuous-decode-steps= scheduler-recv-interval= *prefill-delayer*
        prefill-decode-interval* min-free-slots-delay= max-running-requests-cap= retraction-policy= *uniboost*
        shortest-prefill-aging-factor= load-balance-method= prefill-round-robin-balance""",
    ),
    Group("tokens are sent as soon as the client takes them", noted="stream-interval= batch-notify-size="),
    Group(
        "the layout of the KV cache and its eviction are not tunable",
        noted="""swa-prefix-tails= *-swa-bounded-replay
        radix-eviction-policy* radix-cache-backend= disable-chunked-prefix-cache enable-session-radix-cache
        strip-thinking-cache enable-page-major-kv-layout enable-unified-memory hybrid-cache-checkpoints-level=""",
    ),
    Group(
        "--disable-cuda-graph turns off the graphs of both decode and prefill, and torch.compile is not used",
        noted="""disable-prefill-cuda-graph disable-cuda-graph-padding enable-torch-compile torch-compile-max-bs=
        enable-torch-compile-debug-mode cuda-graph-config= cuda-graph-backend-* cuda-graph-*-prefill context-bucket=
        cuda-graph-prefill-max-context= cuda-graph-tc-compiler= cuda-graph-persistence* *piecewise-cuda-graph*
        enable-breakable-cuda-graph enable-profile-cuda-graph enable-cudagraph-gc""",
    ),
    Group(
        "ranks use plain NCCL or Gloo collectives",
        noted="""disable-custom-all-reduce enable-nccl-nvls enable-symm-mem enable-torch-symm-mem enable-mscclpp
        enable-p2p-check nccl-port= pre-warm-nccl *allreduce-fusion* enable-fused-moe-sum-all-reduce
        boundary-reduction= disable-flashinfer-cutlass-moe-fp4-allgather enable-dp-attention-local-control-broadcast""",
    ),
    Group(
        "a backend is named by --attention-backend or --moe-runner-backend",
        refused="""enable-flashinfer-mla enable-flashmla enable-flashinfer-moe enable-flashinfer-cutlass-moe
        enable-flashinfer-trtllm-moe enable-triton-kernel-moe""",
    ),
    Group(
        "it tunes a kernel of SGLang's; `core plugins` lists the backends here and their flags",
        noted="""sampling-backend= bf16-gemm-backend= triton-attention-* flashinfer-mla-disable-ragged
        disable-flashinfer-autotune flashinfer-autotune-skip-ops= *-shared-experts-fusion
        enable-fused-qk-norm-rope *dsa-topk-backend dsa-paged-mqa-logits-backend= dsa-triton-union=
        enable-dsa-fused-indexer enable-flashindexer enable-flashmla-prefill-token-packing enable-lean-attention
        enable-nvidia-megakernel *-megamoe""",
    ),
    Group(
        "llguidance constrains all output, and is not tunable",
        noted="grammar-backend= constrained-json-* disable-outlines-disk-cache",
    ),
    Group(
        "it tunes SGLang's speculation; core verifies exactly, on the decode backend",
        noted="""speculative-attention-mode= speculative-accept-threshold-* speculative-use-* speculative-ngram-*
        speculative-draft-window-size= speculative-draft-sink-size=
        speculative-skip-dp-mlp-sync speculative-dflash-* speculative-dfly-* speculative-domino-* speculative-dspark-*
        enable-multi-layer-eagle decoupled-spec-*""",
    ),
    Group("on a GPU drafts adapt by default, as --speculative-draft-length says", noted="speculative-adaptive*"),
    Group("speculation overlaps with the host's work by default", noted="enable-beta-spec"),
    Group(
        "one process tokenizes, with the checkpoint's own tokenizer",
        noted="""tokenizer-mode= tokenizer-backend= tokenizer-worker-num= detokenizer-worker-num= *-batch-tokenizer*
        *-tokenizer-batch-*""",
    ),
    Group(
        "start-up always reads safetensors files and warms up, and is not tunable",
        noted="""skip-server-warmup warmups= model-loader-extra-config= weight-loader-* remote-instance-weight-loader-*
        weight-cache-* modelexpress-config= startup-weight-load-mode= checkpoint-prepare-on-startup""",
    ),
    Group("it tunes SGLang's processes", noted="sleep-on-idle use-ray numa-node= gc-*"),
    Group(
        "images and audio are off unless --enable-multimodal is given", noted="disable-multimodal language-model-only"
    ),
    Group(
        "it tunes SGLang's handling of images and audio",
        noted="""mm-* *-mm-* *media* *image-processor* enable-token-space-processor
        enable-precise-embedding-interpolation""",
    ),
    Group(
        "core has one way to cache recurrent state, which works with every page size and with overlap scheduling",
        noted="mamba-radix-cache-strategy= mamba-scheduler-strategy=",
    ),
    Group(
        "snapshots of recurrent state are evicted by use, wherever they lie in the prefix cache",
        noted="mamba-max-states-per-path=",
    ),
    Group(
        "recurrent state is rounded to the nearest value, and only if --mamba-ssm-dtype asks for 16 bits",
        noted="enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=",
    ),
    Group("core always replays the accepted draft tokens into a recurrent state", noted="*linear-replayssm*"),
    Group("it tunes SGLang's handling of recurrent layers", noted="*mamba* linear-attn-*"),
    Group(
        "it is for a model or a device that core does not serve",
        noted="""dsv4-* c128-page-size= inkling2-* *engram* mlx-*
        enable-scattered-sconv enable-amd-monokernel moe-ascend-ops-config=""",
    ),
)

UNSUPPORTED_VALUES: Mapping[str, tuple[str, str]] = {
    "kv_cache_dtype": ("fp8_e4m3", "fp8 fp8_e5m2 mxfp8 int8 nvfp4 fp4_e2m1 fp4_mx_block16 fp4_e4m3_block16"),
    "load_format": (
        "auto",
        """pt npcache sharded_state presharded gguf bitsandbytes mistral layered flash_rl remote remote_instance
        fastsafetensors private runai_streamer""",
    ),
    "device": ("auto", "xpu hpu npu musa mps"),
}
"""For settings that core shares with SGLang: the nearest supported value, and the SGLang values that are refused."""


@dataclass(frozen=True, slots=True)
class SGLangOnlyFlag:
    """One flag, or wildcard family of flags, that SGLang has and core does not."""

    name: str
    group: Group
    refused: bool
    is_switch: bool
    neutral: tuple[str, ...]
    """The values that request nothing. A flag that has none may hold a secret, so its value is never printed."""


def _read(group: Group) -> Iterator[SGLangOnlyFlag]:
    for refused, entries in [(True, group.refused), (False, group.noted)]:
        for name, takes_values, neutral in (entry.partition("=") for entry in entries.split()):
            is_switch = not takes_values and ("*" not in name or name.startswith("enable-"))
            yield SGLangOnlyFlag(name, group, refused, is_switch, tuple(filter(None, neutral.split("|"))))


SGLANG_ONLY_FLAGS = tuple(each for group in GROUPS for each in _read(group))


def family_of(name: str) -> SGLangOnlyFlag | None:
    """Return the wildcard entry that matches a flag's name, or None."""
    return next((each for each in SGLANG_ONLY_FLAGS if "*" in each.name and fnmatchcase(name, each.name)), None)
