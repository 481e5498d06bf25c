"""`core plan --search`: finds the GPUs and flags that serve a rate of requests within latency targets, most cheaply."""
