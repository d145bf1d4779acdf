"""Imports a model with its loss, and writes trained weights back."""
