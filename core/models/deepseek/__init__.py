"""DeepSeek V2 to V3.2, and the models built on them: Kimi-K2 to K2.7, GLM-4.7-Flash, and GLM-5 to 5.2.

All have latent attention, and routed experts beside shared ones.
"""
