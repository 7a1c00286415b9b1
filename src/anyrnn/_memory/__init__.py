"""`memory=`: exact gradients in bounded memory, by keeping a few states and running the rest again in backward."""
