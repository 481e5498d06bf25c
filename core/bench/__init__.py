"""The clients behind `core bench` and `core chat`. They use only OpenAI's API, so any compatible server will do."""
