"""Turns the maps, tasklets and loops of a DaCe program into Shoal's nodes, and fuses those."""
