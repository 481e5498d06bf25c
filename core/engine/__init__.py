"""The engine: turns a Plan into tokens. It knows nothing of text or HTTP.

Start reading at `worker.loop`. Each turn of that loop asks `scheduler` for a `step.Step`, has `runner` launch it on the
device, and commits the result. `cache` tracks the KV pages, and `cache.prefix_cache` holds the eviction policy.
`sampling`, `speculation` and `structured` choose the tokens, and `worker.build` puts it all together.

A running request has a *request index*: its place in every per-request table, on the host and on the device. Arrays
named `rows` (`decode_rows`, `sampled_rows`) hold request indices.
"""
