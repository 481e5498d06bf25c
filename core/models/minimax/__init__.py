"""MiniMax-M2 to M2.7: grouped-query attention with a QK norm across heads and partial RoPE, and routed experts."""
