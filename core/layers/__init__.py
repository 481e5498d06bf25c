"""The layers that models are built from. Each layer holds the kernel that the Plan chose for its site."""
