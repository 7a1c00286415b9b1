"""`memory=`: keeps a state now and then, and runs the steps between them again."""
