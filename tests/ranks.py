"""Lists of devices to test on, and a way to put many programs into one build."""

import copy

import dace
import pytest
from dace.sdfg.replace import replace_datadesc_names
from dace.sdfg.state import ControlFlowRegion

from transforms.dace_faults import symbolic_math


def on(*lists):
    """Parameters for lists of devices such as "cpu cpu". Those with a GPU are marked. A leading ~ marks one as slow."""

    def parameter(text):
        marks = [pytest.mark.gpu] * ("cuda" in text) + [pytest.mark.slow] * text.startswith("~")
        devices = text.lstrip("~").split()
        return pytest.param(devices, marks=marks, id="-".join(devices))

    return list(map(parameter, lists))


def one_after_another(name, sdfgs):
    """One SDFG that runs all of ``sdfgs``. The array ``x`` of the one called ``f`` becomes ``f_x``."""
    whole, previous = dace.SDFG(name), None
    for sdfg in map(copy.deepcopy, sdfgs):
        replace_datadesc_names(sdfg, {array: f"{sdfg.name}_{array.lstrip('_')}" for array in sdfg.arrays})
        whole.symbols.update(sdfg.symbols)
        for array, desc in sdfg.arrays.items():
            whole.add_datadesc(array, desc)
        region, start = ControlFlowRegion(sdfg.name, whole), sdfg.start_block
        whole.add_node(region, is_start_block=previous is None)
        for block in sdfg.nodes():
            region.add_node(block, is_start_block=block is start)
        for edge in sdfg.edges():
            region.add_edge(edge.src, edge.dst, edge.data)
        if previous is not None:
            whole.add_edge(previous, region, dace.InterstateEdge())
        previous = region
    with symbolic_math.adjusted():
        whole = dace.SDFG.from_json(whole.to_json())
    whole.validate()
    return whole
