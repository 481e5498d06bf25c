"""Parts for backends that are written in Triton. These modules import it, so a declaration must not import them."""
