"""Runs a build, in this process or on ranks."""
