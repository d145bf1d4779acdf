"""Walks an ONNX graph, and writes what the lowerings make of it into an SDFG."""
