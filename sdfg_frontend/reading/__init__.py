"""Reads ONNX files, and what comes with them."""
