"""Finds the operators that exporters spell out."""
