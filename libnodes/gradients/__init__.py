"""Derives a node's gradient from its formula."""
