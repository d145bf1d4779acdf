"""ONNX to SDFG."""
