"""Pipeline parallelism: how the stages pass on commands, activations and results."""
