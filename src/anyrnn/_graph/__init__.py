"""A scan as one op in another tool's graph: torch.compile, torch.export, torch.jit.trace and ONNX."""
