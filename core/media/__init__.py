"""Images and audio: from a request's inline data to the embeddings that stand in a prompt."""
