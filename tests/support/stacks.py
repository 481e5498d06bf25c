"""Make a CPU plan run the code that a GPU would."""

from msgspec.structs import replace


def as_on_a_gpu(plan):
    """Switch a plan to Triton attention and LoRA, fused ops and overlap. On a CPU the kernels are interpreted."""
    factory = "core.backends.triton.attention.gqa:make_kernel"
    bindings = tuple(replace(each, factory=factory) if each.phase else each for each in plan.bindings)
    lora = "core.backends.triton.lora.layer:TritonLoRA"
    bindings = tuple(replace(each, factory=lora) if each.kind == "lora" else each for each in bindings)
    return replace(plan, bindings=bindings, fused_ops=True, overlap=True)
