"""The GEMM for MXFP4 and MXFP8 weights with 16-bit activations, for linear layers and grouped experts.

The weights are the left operand, which tensor cores read from registers. `layout` repacks them at load so that each
thread reads exactly its own, `decode` widens them there, and `kernel` is the GEMM, which knows nothing of the format.
"""
