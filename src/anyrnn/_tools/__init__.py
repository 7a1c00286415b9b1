"""`explain`, `check` and `export_onnx`."""
