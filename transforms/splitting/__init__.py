"""Splits the statements of a DaCe program over the ranks, for a user who wrote no multi-device map."""
