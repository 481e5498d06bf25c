"""The parts of `core.Engine`: its step loop, its rank processes, its async interface and its methods for trainers."""
