"""The names and flags of each release, which the compatibility rules need at run time.

These lists record the past. Do not add a new backend or flag to them: being absent is what marks it as new.
"""

from collections.abc import Mapping
from dataclasses import dataclass


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FIRST_NAMES: Mapping[str, frozenset[str]] = {
    "core-serve": _words("""
        attention:torch attention:torch_native attention:triton format:fp8_block format:fp8_channel format:fp8_tensor
        format:fp8_tensor_static format:nvfp4 format:unquantized layout:latent layout:paged moe:torch moe:triton
        quant:torch quant:triton speculative:ngram gpu:a100 gpu:a10 gpu:l4 gpu:l40s gpu:rtx4090 gpu:h100 gpu:h200
        gpu:h20 gpu:b200 gpu:gb200 gpu:rtx5090 gpu:rtxpro6000
        """),
    "core-attn-dsv4": frozenset(),
    "core-attn-fa3": frozenset(),
    "core-attn-flashinfer": _words("attention:flashinfer attention:trtllm_mla flag:flashinfer_prefill_kernel"),
    "core-attn-nsa": _words("""
        attention:dsa attention:nsa flag:dsa_decode_backend flag:dsa_prefill_backend flag:nsa_decode_backend
        flag:nsa_prefill_backend layout:sparse_latent
        """),
    "core-kv-nixl": frozenset(),
    "core-minimax-m3": _words(""),
    "core-deep-gemm": frozenset(),
    "core-deepseek-v4": frozenset(),
    "core-moe-cutlass": _words("moe:cutlass moe:flashinfer_cutlass"),
    "core-moe-flashinfer-trtllm": _words("moe:flashinfer_trtllm"),
    "core-quant-cutlass": _words("quant:cutlass quant:flashinfer_cutlass"),
    "core-quant-int4": _words("""
        format:awq_channel format:awq_g128 format:awq_g32 format:awq_g64 format:gptq_channel format:gptq_g128
        format:gptq_g128_act_order format:gptq_g32 format:gptq_g32_act_order format:gptq_g64 format:gptq_g64_act_order
        format:gptq_v2_channel format:gptq_v2_g128 format:gptq_v2_g128_act_order format:gptq_v2_g32
        format:gptq_v2_g32_act_order format:gptq_v2_g64 format:gptq_v2_g64_act_order moe:triton_int4 quant:triton_int4
        """),
    "core-spec-dflash": frozenset(),
    "core-spec-eagle": _words("speculative:eagle"),
}
"""Each of this project's distributions, with the names that it had in release 0.1.0, as CATEGORY:NAME.

An outside plugin may have taken any other name in good faith, so any other name yields to it. A plugin that joins this
repository later is listed with no names.
"""


@dataclass(frozen=True, slots=True)
class ReleasedFlags:
    """The flags that one release added to `core serve`, `core plan` and `core tune`, besides those of plugins."""

    effective: frozenset[str]
    """The flags that had an effect in the release."""
    sglang_only: frozenset[str]
    """SGLang's flags that the release recognised only to refuse them, or to note that they have no effect."""


RELEASED_FLAGS = (
    ReleasedFlags(  # 0.1.0
        effective=_words("""
            --api-key --assume --attention-backend --attention-data-parallel-size --attn-dp-size --base-gpu-id
            --chat-template --chunked-prefill-size --command --config --context-length --cuda-graph-bs
            --cuda-graph-bs-decode --cuda-graph-max-bs --cuda-graph-max-bs-decode --data-parallel-size
            --decode-attention-backend --device --diff --disable-cuda-graph --disable-decode-cuda-graph
            --disable-hybrid-swa-memory --disable-overlap-schedule --disable-radix-cache --dist-backend --dist-init-addr
            --dist-timeout --download-dir --dp --dp-size --drain-timeout --dtype --enable-dp-attention
            --enable-multimodal --env-report --ep --ep-size --exclude-backend --expect --expert-parallel-size --explain
            --fp4-gemm-backend --fp8-gemm-backend --gemm-backend --gpu --gpu-id-step --host
            --incremental-streaming-output --json --json-model-override-args --kv-cache-dtype --load-format --log-level
            --log-requests --max-queued-requests --max-running-requests --max-total-tokens --mem-fraction-static --model
            --model-path --moe-runner-backend --nccl-init-addr --nnodes --node-rank --page-size --port
            --prefill-attention-backend --quantization --random-seed --reasoning-parser --revision --sampling-defaults
            --served-model-name --skip-tokenizer-init --speculative-algorithm --speculative-draft-attention-backend
            --speculative-draft-model --speculative-draft-model-path --speculative-eagle-topk
            --speculative-moe-runner-backend --speculative-num-draft-tokens --speculative-num-steps --stream-output
            --swa-full-tokens-ratio --tensor-parallel-size --tokenizer-path --tool-call-parser --tp --tp-size
            --trust-remote-code --tuning-table --watchdog-timeout
            """),
        sglang_only=_words("""
            --admin-api-key --allow-auto-truncate --attention-context-parallel-size --attn-cp-size --batch-notify-size
            --bf16-gemm-backend --boundary-reduction --c128-page-size --checkpoint-engine-wait-weights-before-ready
            --checkpoint-prepare-on-startup --collect-tokens-histogram --completion-template --context-bucket
            --cpu-offload-gb --crash-dump-folder --cuda-graph-config --cuda-graph-prefill-max-context
            --cuda-graph-tc-compiler --custom-weight-loader --dcp-size --decode-context-parallel-size
            --decode-log-interval --decrypted-config-file --decrypted-draft-config-file --deepep-mode
            --default-chat-template-kwargs --delete-ckpt-after-loading --detokenizer-worker-num
            --disable-chunked-prefix-cache --disable-cuda-graph-padding --disable-custom-all-reduce
            --disable-flashinfer-autotune --disable-flashinfer-cutlass-moe-fp4-allgather --disable-multimodal
            --disable-normalize-embedding --disable-outlines-disk-cache --disable-prefill-cuda-graph
            --disaggregation-mode --dllm-algorithm --dsa-paged-mqa-logits-backend --dsa-triton-union --dwdp-size
            --elastic-ep-backend --enable-adaptive-dispatch-to-encoder --enable-amd-monokernel --enable-beta-spec
            --enable-breakable-cuda-graph --enable-cache-report --enable-cp-decode-attn-tp --enable-cudagraph-gc
            --enable-custom-logit-processor --enable-deepep-moe --enable-deterministic-inference
            --enable-dp-attention-local-control-broadcast --enable-dp-lm-head --enable-dsa-cache-layer-split
            --enable-dsa-fused-indexer --enable-dynamic-chunking --enable-elastic-expert-backup --enable-ep-moe
            --enable-eplb --enable-flashindexer --enable-flashinfer-cutlass-moe --enable-flashinfer-mla
            --enable-flashinfer-moe --enable-flashinfer-trtllm-moe --enable-flashmla
            --enable-flashmla-prefill-token-packing --enable-flexkv --enable-fp32-lm-head
            --enable-fused-moe-sum-all-reduce --enable-fused-qk-norm-rope --enable-hicache --enable-hierarchical-cache
            --enable-hisparse --enable-http-worker-reuseport --enable-http2 --enable-kv-cache-sharding
            --enable-layerwise-nvtx-marker --enable-lean-attention --enable-linker-mla-dedup --enable-lmcache
            --enable-lora --enable-memory-saver --enable-metrics --enable-mis --enable-mixed-chunk --enable-mscclpp
            --enable-multi-layer-eagle --enable-nccl-nvls --enable-nvidia-megakernel --enable-p2p-check
            --enable-page-major-kv-layout --enable-paged-experts --enable-pd-role-switch --enable-pdmux
            --enable-precise-embedding-interpolation --enable-prefill-cp --enable-prefill-weight-versions
            --enable-priority-scheduling --enable-profile-cuda-graph --enable-quant-communications
            --enable-request-time-stats-logging --enable-response-store --enable-scattered-sconv
            --enable-session-radix-cache --enable-single-batch-overlap --enable-ssl-refresh --enable-streaming-session
            --enable-strict-thinking --enable-symm-mem --enable-tf32-matmul --enable-token-space-processor
            --enable-torch-compile --enable-torch-compile-debug-mode --enable-torch-symm-mem
            --enable-tp-lm-head-all-to-all --enable-trace --enable-triton-kernel-moe --enable-two-batch-overlap
            --enable-unified-cache-external-linker --enable-unified-memory --enable-watermark --encoder-only
            --encoder-urls --engine-info-bootstrap-port --ep-dispatch-algorithm --ep-num-redundant-experts
            --expert-balancedness-report-mode --extra-metric-labels --fastapi-root-path --file-storage-path
            --flashinfer-a2a-dispatch-type --flashinfer-autotune-skip-ops --flashinfer-mla-disable-ragged
            --flashinfer-mxfp4-moe-precision --flexkv-config-file --forward-hooks --fuseep-mode --gated-launch-port
            --grammar-backend --grpc-mode --grpc-port --hf-chat-template-name
            --hierarchical-sparse-attention-extra-config --hisparse-config --hybrid-cache-checkpoints-level
            --indexer-kv-cache-dtype --init-expert-location --is-embedding --kt-weight-path --kv-events-config
            --language-model-only --language-only --lm-head-vp-size --lmcache-config-file --load-balance-method
            --load-publish-endpoint --load-snapshot-publish-interval --log-level-http --log-requests-level
            --log-schedule-decisions --lora-backend --lora-paths --max-ep-size --max-lora-rank --max-loras-per-batch
            --max-prefill-tokens --max-running-requests-cap --min-free-slots-delay --model-checksum
            --model-config-parser --model-impl --model-loader-extra-config --modelexpress-config --modelopt-quant
            --moe-a2a-backend --moe-ascend-ops-config --moe-data-parallel-size --moe-dense-tp-size --moe-dp-size
            --mooncake-ib-device --msprobe-dump-config --nccl-port --num-continuous-decode-steps
            --num-reserved-decode-tokens --numa-node --offload-group-size --pdmux-config-path --pipeline-parallel-size
            --pp --pp-async-batch-depth --pp-max-micro-batch-size --pp-size --pre-warm-nccl --preferred-sampling-params
            --prefill-kv-cache-dequant-dtype --prefill-max-requests --prefill-only-disable-kv-cache
            --prefill-round-robin-balance --qsa-indexer-dtype --quantization-param-path --quantize-and-serve
            --radix-cache-backend --retraction-policy --return-aux-hidden-state-layer-ids --return-hidden-states-mode
            --return-input-ids --return-output-ids --rl-on-policy-target --rl-quant-profile --sampling-backend
            --sampling-mask-max-tokens --schedule-conservativeness --schedule-policy --scheduler-recv-interval
            --shared-experts-tp-size --shortest-prefill-aging-factor --show-time-cost --sidecar --sidecar-args
            --skip-server-warmup --sleep-on-idle --sm-group-num --soft-watchdog-timeout --spec-trace-dir
            --speculative-attention-mode --speculative-draft-kv-cache-dtype --speculative-draft-load-format
            --speculative-draft-model-quantization --speculative-draft-model-revision --speculative-draft-sink-size
            --speculative-draft-window-size --speculative-moe-a2a-backend --speculative-skip-dp-mlp-sync
            --speculative-token-map --ssl-ca-certs --ssl-certfile --ssl-keyfile --ssl-keyfile-password
            --startup-weight-load-mode --stream-interval --stream-response-default-include-usage --strip-thinking-cache
            --swa-prefix-tails --tbo-token-distribution-threshold --tokenizer-backend --tokenizer-mode
            --tokenizer-worker-num --tool-server --torch-compile-max-bs --torchao-config --trace-modules
            --training-free-loop --trust-request-chat-template --uno-lora-path --use-ray
            --uvicorn-access-log-exclude-prefixes --warmups --weight-version
            """),
    ),
)
"""The flags that each release added, oldest release first."""
