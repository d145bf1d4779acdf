"""Compile ONNX models and DaCe programs to native code for one device or many."""
