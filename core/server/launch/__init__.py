"""Starts, supervises and stops the server and its nodes."""
