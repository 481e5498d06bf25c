"""Estimates a plan's throughput and latency from its sites, without a GPU.

`kernels` prices one call of a site, `collectives` one exchange between ranks, and `steps` adds them up for a batch.
`serving` turns steps into the figures of a `Workload`, with the lengths of draft in `drafts` and the waits of random
arrivals in `queueing`. Every constant is in `efficiencies`.
"""
