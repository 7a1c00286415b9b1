"""The user's cell as a Python object: how to call it, copy it, watch it and find its state."""
