"""The pieces that models are made of. Each shell holds the backend that the Plan chose for its site."""
