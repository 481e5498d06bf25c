"""The implementation of `core verify`: generate cases from a backend's offers, check them, and report."""
