"""Passes that make fewer nodes of many."""
