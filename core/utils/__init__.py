"""Small helpers that do not depend on models or serving."""
