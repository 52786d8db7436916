"""The encoder, ONNX export and adaptation to a new site."""
