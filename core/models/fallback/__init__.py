"""The transformers fallback, which serves an architecture that has no native family from transformers' own modules.

1. `tracing` runs the modules' forward pass without weights, and records its operations as a graph.
2. `passes` checks that only attention looks at other tokens, and finds the linear layers, norms, RoPE and experts that
   core has kernels for. Both go by what the operations compute, never by a model's name.
3. `sites` describes the result to the planner, and `modules` runs it in the engine.
"""
