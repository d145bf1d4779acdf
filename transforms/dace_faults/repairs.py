"""Gives a DaCe program the meaning that its source has in Python, or refuses it."""

import copy
import sys
import warnings
from typing import Any

import dace
from dace.frontend.python.parser import DaceProgram

from libnodes import postponed
from libnodes.errors import Error, InputError
from transforms.dace_faults import (
    aliases,
    arithmetic,
    broadcasts,
    comparisons,
    conditions,
    copies,
    empty_slices,
    fourier,
    guarded_indices,
    hazards,
    indices,
    library_operands,
    lost_views,
    operators,
    overlaps,
    periodic_indices,
    positions,
    promotion,
    reductions,
    reversed_copies,
    rounded_lengths,
    single_elements,
    slice_bounds,
    slice_views,
    stored_divisions,
    stray_states,
    strides,
    symbolic_arguments,
    unit_products,
    unit_slices,
    vector_solves,
)
from transforms.dace_faults.source import Source
from transforms.multidevice.local_copies import remove_local_copies


@periodic_indices.covering_whole_arrays()
@symbolic_arguments.as_numbers()
@fourier.known_to_the_parser()
def parse(program: DaceProgram) -> dace.SDFG:
    """The graph of ``program``. Its statements are repaired before DaCe simplifies it, which would blur them."""
    try:
        sdfg = _parsed(program)
    except Error:
        raise
    except Exception as error:
        raise InputError(f"DaCe cannot use {program.name}: {_sentence(error)} {_remedy(program)}") from error
    stray_states.move_into_their_regions(sdfg)
    _repair_statements(sdfg, Source(sdfg, program.global_vars))
    return _simplified(sdfg) if dace.Config.get_bool("optimizer", "automatic_simplification") else sdfg


def _simplified(sdfg: dace.SDFG) -> dace.SDFG:
    """``sdfg`` itself where DaCe's simplification fails, as it does on some views, conditions and writes."""
    simpler = copy.deepcopy(sdfg)
    try:
        with reversed_copies.keeping_directions():
            simpler.simplify(validate=True)
    except Exception:
        return sdfg
    return sdfg if any(hazards.unordered_writes(simpler)) else simpler


def adopt(sdfg: dace.SDFG) -> dace.SDFG:
    """A copy of a graph that the user parsed, unless simplifying or storing it has changed its meaning."""
    source = Source(own := copy.deepcopy(sdfg))
    single_elements.correct(own)
    reversed_copies.restore(own, source)
    comparisons.refuse_decided(own, source)
    stored_divisions.refuse_rounded(own, source)
    fourier.refuse_lost(own, source)
    hazards.refuse_unordered_writes(own, bool(source.functions))
    hazards.refuse_early_reads(own)
    return own


def repair(sdfg: dace.SDFG) -> None:
    """Repairs ``sdfg``, which may be simplified, expanded or split. Raises InputError where it cannot."""
    postponed.resume(sdfg)
    stray_states.move_into_their_regions(sdfg)
    for nested in sdfg.all_sdfgs_recursive():
        remove_local_copies(nested)
    stored_divisions.restore_and_protect(sdfg)
    _repair_statements(sdfg, Source(sdfg))
    rounded_lengths.correct(sdfg)
    guarded_indices.count_from_the_end(sdfg)
    overlaps.read_before_writing(sdfg)
    hazards.read_before_overwriting(sdfg)
    arithmetic.follow_numpy(sdfg)
    empty_slices.allocate_nothing(sdfg)


def _repair_statements(sdfg: dace.SDFG, source: Source) -> None:
    slice_bounds.refuse_misread(source)
    single_elements.correct(sdfg)
    aliases.refuse_shared_variables(sdfg, source)
    lost_views.refuse_changes(sdfg, source)
    placings = unit_slices.follow_axes(sdfg, source)
    conditions.keep_their_values(sdfg)
    broadcasts.restore_operands(sdfg, source, placings)
    slice_views.turn_into_arrays(sdfg, source)
    strides.restore(sdfg, source)
    indices.widen_and_wrap(sdfg)
    operators.follow_python(sdfg)
    positions.search_in_order(sdfg)
    reductions.correct(sdfg)
    promotion.follow_numpy(sdfg, source)
    operators.negate_booleans(sdfg)
    comparisons.hide_floats(sdfg)
    reductions.expand_conversions(sdfg)
    library_operands.pass_through_temporaries(sdfg)
    vector_solves.solve_for_two_columns(sdfg)
    fourier.take_over(sdfg)
    unit_products.turn_into_maps(sdfg)
    copies.turn_into_maps(sdfg, source, placings)


def _parsed(program: DaceProgram) -> dace.SDFG:
    """DaCe's parser imports mpi4py.MPI if it can, which starts MPI and opens ports. It can do without."""
    hidden = sys.modules.setdefault("mpi4py.MPI", None) is None  # type: ignore[arg-type]
    types = {name: program.signature.parameters[name].annotation for name in program.default_args}
    # Unless it gets a value for it, DaCe makes a constant of an argument that has a default.
    typed = {n: t.type(program.default_args[n]) for n, t in types.items() if isinstance(t, dace.typeclass)}
    try:
        with dace.config.set_temporary("compiler", "lineinfo", value="inspect"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using sets for connectors")  # of the parser's own calls
            return program.to_sdfg(**typed, simplify=False)
    finally:
        if hidden:
            sys.modules.pop("mpi4py.MPI", None)


def _sentence(error: Any) -> str:
    return f"{str(error).rstrip('. ') or type(error).__name__}."


def _remedy(program: DaceProgram) -> str:
    parameters = program.signature.parameters
    untyped = [n for n in program.argnames if n in parameters and parameters[n].annotation is parameters[n].empty]
    if untyped := [name for name in untyped if name not in program.default_args]:
        return f"Its argument {untyped[0]} needs a type, such as dace.float32[N]."
    return "DaCe's parser takes only a part of Python and NumPy. Write that statement in another way."
