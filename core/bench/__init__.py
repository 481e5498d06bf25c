"""The load generator behind `core bench`. It uses only OpenAI's API, so it works with any compatible server."""
