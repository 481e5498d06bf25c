"""Tokenization, request validation and detokenization, shared by the HTTP server and `Engine`."""
