"""What goes into an exported folder beside its weights: a model card, or an ONNX graph."""
