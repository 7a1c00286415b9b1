"""Ways to run a program over time."""
