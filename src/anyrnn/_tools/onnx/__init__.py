"""`export_onnx`.

torch's exporters do the translation. They assume that a batch has two rows or more, and that the cell is a function of
its arguments, so the model is run beside the cell before it is put in place.
"""
