"""Turns a node's formula into maps and C++, or into a call of a support library."""
