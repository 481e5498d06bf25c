from tests.planning.conftest import core, install, model, plan

__all__ = ["core", "install", "model", "plan"]
