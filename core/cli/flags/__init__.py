"""Reads flags from a command line, a YAML file and the environment, and treats those that only SGLang has."""
