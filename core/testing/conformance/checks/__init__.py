"""The checks that one case runs, for each kind of backend."""
