"""Built-in plugins. They register through the same entry points and hooks as any other."""
