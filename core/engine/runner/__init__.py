"""The model runner: turns a scheduled step into a forward pass, with or without CUDA graphs."""
