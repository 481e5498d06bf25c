"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, DeepSeek-V3's experts, and an MTP layer."""
