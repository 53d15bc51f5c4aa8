"""The two-input module and its ONNX graph."""
