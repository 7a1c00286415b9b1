"""`fold`: a cell over a stream of keyed events, with the exact gradient of all of it and one chunk in RAM."""
