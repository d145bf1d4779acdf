"""The C interface that is added to a program's generated code.

Every program gets the same five functions, which take all arguments in one array. That costs far less per call than
DaCe's own marshalling, has no limit on the number of arguments, and turns C++ exceptions into messages.
"""

from collections.abc import Collection, Mapping, Sequence

import dace
from dace.codegen.targets.cpp import mangle_dace_state_struct_name

from libnodes.build.support_library import SOURCES


def is_by_value(desc: dace.data.Data) -> bool:
    """Whether the argument's slot points at its value, rather than holding an array's address."""
    return isinstance(desc, dace.data.Scalar) and desc.storage != dace.StorageType.GPU_Global


def entry_code(
    sdfg: dace.SDFG,
    arguments: Mapping[str, dace.data.Data],
    symbols: Collection[str],
    buffers: Sequence[str],
    persistent: Sequence[str],
    uses_cuda: bool,
) -> str:
    """``symbols`` are the arguments that DaCe's initializer takes, ``buffers`` the arrays in the arena, and
    ``persistent`` the fields of DaCe's state that hold values from call to call."""
    name, state = sdfg.name, f"static_cast<{mangle_dace_state_struct_name(sdfg)} *>(state)"
    values = {
        argument: f"shoal::{'Value' if is_by_value(desc) else 'Address'}{{slots[{slot}]}}"
        for slot, (argument, desc) in enumerate(arguments.items())
    }
    places = (
        f"{state}->__{sdfg.cfg_id}_{array} = shoal::Address{{addresses[{n}]}};" for n, array in enumerate(buffers)
    )
    other = f"static_cast<{mangle_dace_state_struct_name(sdfg)} *>(other)"
    swaps = (f"if (which == {n}) std::swap({state}->{field}, {other}->{field});" for n, field in enumerate(persistent))
    call = f"__program_{name}({', '.join([state, *values.values()])});"
    if uses_cuda:
        call = f"__dace_gpu_set_all_streams({state}, shoal::Address{{stream}}); {call}"
        call += f" shoal::check_gpu(__dace_gpu_last_error({state}));"
    return "\n".join(
        [
            f'#include "{SOURCES / "include" / "entry.h"}"',
            f"SHOAL_DECLARE_CUDA({mangle_dace_state_struct_name(sdfg)})" if uses_cuda else "",
            f"SHOAL_START(__dace_init_{name}({', '.join(values[symbol] for symbol in symbols)}))",
            f"SHOAL_PLACE({' '.join(places)})",
            f"SHOAL_SWAP({' '.join(swaps)})",
            f"SHOAL_RUN({call})",
            f"SHOAL_STOP(__dace_exit_{name}({state}))",
            "",
        ]
    )
