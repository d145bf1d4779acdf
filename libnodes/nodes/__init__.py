"""The library nodes, each with its expansions and its gradient."""
