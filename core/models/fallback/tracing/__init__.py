"""Records the forward pass of a transformers model as a graph, without loading or allocating its weights."""
