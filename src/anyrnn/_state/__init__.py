"""State that outlives a call: a table of detached rows by key, and what lends them a gradient."""
