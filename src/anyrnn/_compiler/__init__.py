"""The IR of one step and its partition into stages. Nothing here knows about time, flags or devices."""
