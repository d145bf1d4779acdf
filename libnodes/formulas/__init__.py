"""What a node's formula is made of, beside :mod:`libnodes.expression`: types, sizes, functions and axes."""
