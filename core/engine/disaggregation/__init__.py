"""Moves KV from a prefill worker's ranks to a decode worker's, on threads and CUDA streams beside the model's."""
