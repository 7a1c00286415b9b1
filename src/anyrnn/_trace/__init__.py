"""From a watched step to a program."""
