"""Shoal's public names and arguments. ``python -m tests.releases.interface`` prints them as JSON, for a release."""

import dataclasses
import importlib
import inspect
import json

import typer

from shoal import _cli

PACKAGES = ("shoal", "sdfg_frontend", "transforms", "libnodes")
#: What the manual and the examples use, beyond the packages' ``__all__``.
USED = {
    "libnodes.autodiff": "add_backward_pass",
    "libnodes.expression": "call cast equal select",
    "libnodes.operator": "Expansion",
    "sdfg_frontend.sample": "residual_network",
    "shoal.backend": "is_compatible prepare run_model run_node supports_device",
    "shoal.testing": "assert_matches",
}
#: The members that the manual uses of objects whose classes it does not name.
HANDED_OUT = {
    "sdfg_frontend.importing.builder.Builder": (
        "check compute constant elementwise reduce require require_shape reshape transpose"
    ),
    "sdfg_frontend.model.Port": "dtype shape",
    "sdfg_frontend.importing.tensor.Tensor": "__getitem__ dtype shape",
    "libnodes.formulas.space.Operand": "shape strides",
    "libnodes.formulas.space.IterationSpace": "axes",
    "transforms.sharding.plan.Load": "bytes_sent flops peak_memory weight_bytes",
}
_SPECIAL = ("__call__", "__enter__", "__exit__", "__getitem__")


def _is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in PACKAGES


def _arguments(function):
    """Each as ``name`` or ``name=default``, with ``/`` and ``*`` where Python has them."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    kinds = [parameter.kind for parameter in bare]
    found = list(map(str, bare))
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        found.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if count := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        found.insert(count, "/")
    return found


def _members(kind, names=None):
    """The arguments of each method that Shoal defines, and None for each other attribute."""
    own = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in sorted(own | fields):
        if name in names if names else not name.startswith("_") or name in _SPECIAL:
            member = getattr(kind, name, None)
            if not inspect.isroutine(member) or not callable(member):
                yield name, None
            elif _is_ours(member):
                yield name, _arguments(member)


def _constructor(kind):
    init = kind.__init__
    while inspect.isfunction(init) and init.__module__ == "dace.properties":  # it wraps each one without `wraps`
        init = inspect.getclosurevars(init).nonlocals["init"]
    return _arguments(init)[1:] if inspect.isfunction(init) else None


def names():
    """The arguments of everything public by its dotted name, or None if it takes none."""
    found = {}
    listed = {package: " ".join(importlib.import_module(package).__all__) for package in PACKAGES}
    for module, members in (listed | USED).items():
        for name in members.split():
            thing, path = getattr(importlib.import_module(module), name), f"{module}.{name}"
            if inspect.isclass(thing):
                found[path] = _constructor(thing)
                found |= {f"{path}.{member}": arguments for member, arguments in _members(thing)}
            else:
                found[path] = _arguments(thing) if inspect.isroutine(thing) else None
    for path, members in HANDED_OUT.items():
        module, _, name = path.rpartition(".")
        kind = getattr(importlib.import_module(module), name)
        found |= {f"{name}.{member}": arguments for member, arguments in _members(kind, members.split())}
    return found


def commands():
    """The arguments of each command, in the form of a function's: its flags come after ``*``."""
    found = {}
    for name, command in typer.main.get_command(_cli.application()).commands.items():
        positional, flags = [], []
        for parameter in command.params:
            default = "" if parameter.required else f"={parameter.default!r}"
            if parameter.param_type_name == "argument":
                positional.append(parameter.name + default)
            else:
                form = "" if parameter.is_flag else " VALUE..." if parameter.multiple else " VALUE"
                flags += [flag + form + default for flag in (*parameter.opts, *parameter.secondary_opts)]
        found[f"shoal {name}"] = [*positional, "*", *flags]
    return found


def described():
    return names() | commands()


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in sorted(described().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
