"""Passes that choose the types and strides of arrays."""
