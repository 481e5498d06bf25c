"""gpt-oss: sliding-window and full attention with sinks, and routed experts with biases and a clamped activation."""
