"""The KV cache's bookkeeping on the host: page pools, and the radix prefix cache with its eviction policy."""
