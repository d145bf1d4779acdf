"""Passes that ready one rank's program for its device."""
