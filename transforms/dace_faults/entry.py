"""The C interface that is added to a program's generated code.

Every program gets the same five functions, which take all arguments in one array. That costs far less per call than
DaCe's own marshalling, has no limit on the number of arguments, and turns C++ exceptions into messages.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import dace
from dace.codegen.codeobject import CodeObject
from dace.codegen.targets.cpp import mangle_dace_state_struct_name

from libnodes.build.support_library import SOURCES
from libnodes.formulas import sizes


def is_by_value(desc: dace.data.Data) -> bool:
    """Whether the argument's slot points at its value, rather than holding an array's address."""
    return isinstance(desc, dace.data.Scalar) and desc.storage != dace.StorageType.GPU_Global


@dataclass(frozen=True)
class Entry:
    #: In the order of their slots.
    arguments: dict[str, dace.data.Data]
    #: For each transient that holds values from call to call, the symbols on which its layout depends.
    persistent: list[list[str]]
    #: Whether a call waits for the GPU, or allocates on it.
    waits: bool
    #: Whether the program's state holds nothing that was made for one set of sizes.
    is_resizable: bool


def add_entry(sdfg: dace.SDFG, objects: Sequence[CodeObject], buffers: Sequence[str]) -> Entry:
    """Adds the functions to the ``objects`` that were generated for ``sdfg``. ``buffers`` lie in the arena."""
    symbols = sdfg.used_symbols(all_symbols=False)
    arguments = sdfg.arglist(free_symbols=symbols)
    initializer = sdfg.init_signature(for_call=True, free_symbols=symbols).replace(",", " ").split()
    body, found, _ = objects[0].clean_code.partition(f"*__dace_init_{sdfg.name}(")
    assert found
    persistent = {
        field: sorted(sizes.names(*desc.shape, *desc.strides))
        for owner, name, desc in sdfg.arrays_recursive()
        if desc.transient and desc.lifetime == dace.AllocationLifetime.Persistent
        if re.search(rf"__state->{(field := f'__{owner.cfg_id}_{name}')}\b", body)
    }
    uses_cuda = any(code.language == "cu" for code in objects)
    is_resizable = not persistent and not any(_names_at_the_start(code.clean_code) & {*initializer} for code in objects)
    objects[0].code = _with_recycled_temporaries(objects[0].code)
    objects[0].code += _functions(sdfg, arguments, initializer, buffers, list(persistent), uses_cuda)
    waits = bool(re.search(r"cuda(\w*Synchronize|Malloc|Free)\(", body))
    return Entry(arguments, list(persistent.values()), waits, is_resizable)


def _names_at_the_start(code: str) -> set[str]:
    """Those that the initializer uses, other than to pass them to that of the GPU."""
    bodies = re.findall(r"__dace_init_\w+\([^;{]*\)\s*\{((?s:.*?))__dace_exit_", code)
    return set(re.findall(r"\w+", re.sub(r'//.*|".*"|__dace_init_cuda\(.*', "", "".join(bodies))))


def _with_recycled_temporaries(code: str) -> str:
    code, headers = re.subn(
        "<dace/dace.h>", lambda found: f'{found[0]}\n#include "{SOURCES / "include" / "heap.h"}"', code
    )
    assert headers
    return re.sub(r"\bdace::(aligned_(new|delete)_array)\b", r"shoal::\1", code)


def hash_header(sdfg: dace.SDFG, key: str) -> str:
    """In place of DaCe's ``hash.h``, which takes long to work out."""
    return f'#define __HASH_{sdfg.name} "{key}"\n'


def _functions(
    sdfg: dace.SDFG,
    arguments: Mapping[str, dace.data.Data],
    symbols: Collection[str],
    buffers: Sequence[str],
    persistent: Sequence[str],
    uses_cuda: bool,
) -> str:
    """``symbols`` are the arguments that DaCe's initializer takes, and ``persistent`` fields of its state."""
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
