"""A load generator for any server that speaks OpenAI's protocol. It knows nothing of core's own."""
