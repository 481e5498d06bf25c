"""The caches' bookkeeping on the host: a manager and a pool for each cache group, and the radix prefix cache."""
