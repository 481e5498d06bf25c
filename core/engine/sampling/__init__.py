"""Sampling on the device: the sampler, logprobs, and the acceptance of draft tokens."""
