from msgspec.structs import replace


def as_on_a_gpu(plan):
    """Triton's attention and small operations, with overlap. Without a GPU they run in the interpreter."""
    factory = "core.backends.triton.attention.gqa:make_kernel"
    bindings = tuple(replace(each, factory=factory) if each.phase else each for each in plan.bindings)
    return replace(plan, bindings=bindings, fused_ops=True, overlap=True)
