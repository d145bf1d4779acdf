"""Lets the temporaries of a loop lie in the arena, though their sizes change from one iteration to the next."""

from collections import defaultdict

import dace
from dace.sdfg import nodes

from libnodes import Compute
from libnodes.formulas import sizes
from transforms.lifting.passes import StatementPass
from transforms.lifting.reader import Reader, is_temporary
from transforms.lifting.statement import swept


class BoundTemporaries(StatementPass):
    """Gives each such temporary the largest shape that it takes. Its statements use a part of it."""

    def rewrite(self, sdfg: dace.SDFG) -> int:
        reader, users, count = Reader(sdfg), defaultdict[str, list](list), 0
        for state in sdfg.states():
            for access in state.data_nodes():
                users[access.data].append(state)
        for name, states in users.items():
            desc, scope = sdfg.arrays[name], reader.scope_of(states[0])
            if not is_temporary(desc) or not sizes.names(*desc.shape) & scope.spans.keys():
                continue
            is_simple = all(isinstance(node, nodes.AccessNode | Compute) for state in states for node in state.nodes())
            if not is_simple or any(sum(isinstance(n, Compute) for n in state.nodes()) != 1 for state in states):
                continue
            if any(reader.scope_of(state).spans != scope.spans for state in states):
                continue
            found = [swept(extent, scope.spans) for extent in reader.arrays[name].shape]
            shape = [sizes.maximum(span[1], 0) for span in found if span]
            if len(shape) == len(found):
                desc.set_shape(shape, sizes.dense_strides(shape), sizes.product(shape))
                count += 1
        return count
