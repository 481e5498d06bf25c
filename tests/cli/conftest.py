"""The command line is tested through `core plan`, with the planner's fixtures."""

from tests.planning.conftest import core, install, model, plan

__all__ = ["core", "install", "model", "plan"]
