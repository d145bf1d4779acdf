"""The result of ``a.sum()`` is called ``sum``. In a condition, DaCe takes that for Python's own and drops it."""

import builtins

import dace
from dace.sdfg.replace import replace_datadesc_names

from libnodes.errors import InputError
from transforms.flow import assigned_symbols


def keep_their_values(sdfg: dace.SDFG) -> None:
    """Renames such results before simplification, and refuses a graph that has lost one."""
    for nested in sdfg.all_sdfgs_recursive():
        known = {*nested.arrays, *nested.symbols, *nested.constants, *assigned_symbols(nested)}
        codes = [code for region in nested.all_control_flow_regions() for code in region.get_meta_codeblocks()]
        read = {name for code in codes for name in code.get_free_symbols()} & vars(builtins).keys()
        if lost := read - known - {"True", "False"}:
            raise InputError(
                f"DaCe's simplification has removed the value of .{min(lost)}() in a condition of {nested.name}. "
                f"Write np.{min(lost)}(a) in place of a.{min(lost)}()."
            )
        results = [name for name, desc in nested.arrays.items() if desc.transient and name in vars(builtins)]
        replace_datadesc_names(nested, {name: dace.utils.find_new_name(f"the_{name}", known) for name in results})
