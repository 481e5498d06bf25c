"""The Triton kernels of sparse MLA: the cache write, the indexer, and gathered and masked attention."""
