"""Turns the SDFG of a loss into that of a training step."""
