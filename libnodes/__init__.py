"""Library nodes, their expansions and their C++ support code."""
