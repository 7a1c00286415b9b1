"""What a cell is: one step of any callable, torch's own cells, and copies of a cell."""
