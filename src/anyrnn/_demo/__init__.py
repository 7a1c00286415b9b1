"""`python -m anyrnn demo`: a byte-level language model."""
