"""`core verify` on this repository's backends. A GPU runs every case, and a CPU has time for only some."""

import os
import subprocess
import sys

import pytest

from core.testing import assert_verified
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.verification import Selection, select
from core.testing.kernels import ON_GPU

# Each entry is a backend, an offer's number and a case. A case of None means all of the offer's cases.
ON_ANY_DEVICE = [
    ("quant:torch", 1, None),
    *(("moe:torch", 1, f"weight_format={each},hidden=144,experts=4") for each in ("fp8_block", "nvfp4")),
    ("moe:torch", 1, "routing=sigmoid_biased,groups=4,kept_groups=2,ep_size=2,hidden=32"),
    ("moe:torch", 1, "activation=relu2,gated=false,hidden=32"),
    ("moe:torch", 1, "activation=swiglu_oai,swiglu_limit=7.0,bias=true,hidden=32"),
    ("attention:torch", 1, "head_dim=40,sinks=true,kv_scaled=true,kv_dtype=fp8_e4m3"),
    ("attention:torch", 1, "head_dim=40,group_size=7,kv_heads=1,window=20,page_size=3"),
    ("attention:torch", 1, "head_dim=40,phase=decode,kv_dtype=fp8_e4m3,window=150,page_size=1"),
    ("attention:torch", 2, "head_dim=40,dtype=float16,kv_dtype=float16"),
    ("attention:torch", 2, "head_dim=40,phase=decode,kv_dtype=fp8_e4m3"),
    ("attention:torch", 3, "head_dim=8,window=20"),
    ("attention:torch", 4, "head_dim=8,page_size=3"),
    ("attention:torch", 5, "head_dim=40,mask=tree"),
    ("recurrent:torch", 1, "conv_bias=true,output_gate=sigmoid,key_dim=40,conv_width=2"),
    ("recurrent:torch", 2, "phase=decode,dtype=float16,group_size=3,draft_tokens=1"),
    ("recurrent:torch", 2, "phase=verify,conv_bias=true,state_dtype=bfloat16"),
    ("quant:torch", 2, "weight_format=fp8_block,bias=true"),
    ("moe:torch", 2, "hidden=32,intermediate=48,experts=4"),
    ("recurrent:torch", 4, "phase=decode,conv_bias=true"),
    ("nsa", 1, "head_dim=40"),
    ("nsa", 7, "head_dim=40,phase=verify,mask=tree,kv_dtype=fp8_e4m3"),
    ("ngram", 1, "top_k=3,draft_tokens=7"),
    ("eagle", 1, "draft_kind=mtp"),
    ("eagle", 2, "top_k=3,draft_tokens=7"),
]
FP8 = "fp8_block", "fp8_channel", "fp8_tensor", "fp8_tensor_static"
INTERPRETED = [
    ("quant:triton", 1, "rows=200,columns=272,bias=true"),
    *(
        ("quant:triton", offer, f"weight_format={each},rows=200,columns=272,bias=true")
        for each in FP8
        for offer in (2, 3)
    ),
    ("quant:triton", 4, "rows=200,columns=272,bias=true"),
    ("moe:triton", 1, "experts=8,routing=sigmoid_biased,groups=4,kept_groups=2,ep_size=2"),
    ("moe:triton", 2, "weight_format=fp8_block,hidden=144,intermediate=256,experts=3"),
    ("moe:triton", 2, "weight_format=fp8_tensor_static,hidden=144,experts=3"),
    ("moe:triton", 2, "weight_format=fp8_block,intermediate=144,experts=3,activation=relu2,gated=false"),
    ("moe:triton", 3, "weight_format=fp8_channel,experts=3"),
    ("moe:triton", 4, "hidden=144,experts=3"),
    ("quant:triton", 6, "rows=40,columns=48,bias=true"),
    ("moe:triton", 6, "hidden=16,intermediate=16,experts=3"),
    ("quant:triton_int4", 1, "weight_format=gptq_g32_act_order,rows=72,columns=96"),
    ("moe:triton_int4", 1, "weight_format=awq_g32,experts=3"),
    ("attention:triton", 1, "head_dim=32,window=150,page_size=64"),
    ("attention:triton", 1, "head_dim=40,dtype=float32,window=20,page_size=1"),
    ("attention:triton", 1, "head_dim=40,kv_heads=1,group_size=7,kv_dtype=fp8_e4m3,page_size=3"),
    ("attention:triton", 1, "head_dim=40,kv_heads=1,group_size=7,kv_dtype=fp8_e4m3,page_size=3,phase=decode"),
    ("attention:triton", 1, "head_dim=32,dtype=float32,window=20,phase=decode"),
    ("attention:triton", 2, "head_dim=48,rope_dim=16,kv_dtype=fp8_e4m3"),
    ("attention:triton", 2, "head_dim=32,dtype=float32,group_size=3,latent_dim=40,rope_dim=8,value_dim=40,page_size=3"),
    ("attention:triton", 3, "head_dim=48"),
    ("attention:triton", 4, "head_dim=32,kv_heads=1,window=20"),
    ("attention:triton", 6, "head_dim=48"),
    ("recurrent:triton", 1, "conv_bias=true,output_gate=sigmoid,key_dim=40,key_heads=1,conv_width=2"),
    ("recurrent:triton", 4, "phase=decode,conv_bias=true,value_dim=40"),
    ("nsa", 8, "head_dim=48"),
]


@pytest.mark.parametrize(("name", "offer", "case"), ON_ANY_DEVICE, ids=str)
def test_a_backend_that_runs_anywhere(name, offer, case):
    assert_verified(name, offer=offer, case=case)


@pytest.mark.skipif(ON_GPU, reason="the GPU runs them all")
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # Rows that nothing writes or reads start as NaN.
@pytest.mark.parametrize(("name", "offer", "case"), INTERPRETED, ids=str)
def test_a_triton_backend_in_the_interpreter(name, offer, case):
    assert_verified(name, offer=offer, case=case, interpret=True)


def runnable_here():
    """Return the ids of the backends that `core verify` can run on this machine."""
    chosen = select(Machine.find(), Selection())
    kernels = {design.installed.id for design, cases in chosen.items() if not isinstance(cases, str)}
    return [*sorted(kernels), "transfer:tcp"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", runnable_here() if ON_GPU else [])
def test_every_case_of_every_backend(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    jobs = ["--jobs", "4"] if "PYTEST_XDIST_WORKER" in os.environ else []  # Each job holds a CUDA context.
    subprocess.run([sys.executable, "-m", "core", "verify", name, "--record", tmp_path, *jobs], check=True)
    assert list(tmp_path.glob(f"sm*/{name.replace(':', '-')}.json"))
