"""DeepSeek V2, V3, V3.1, V3.2 and R1, and Kimi-K2: latent attention, grouped routing and shared experts."""
