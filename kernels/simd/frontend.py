"""Numba's front end, cut down to what kernels use: it types a Python function and lowers it to LLVM IR.

Its back end is left out, since that compiles every helper apart and always for the host CPU. So are its libraries
for NumPy, lists and strings, whose loading would take longer than compiling a whole product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.core import compiler, cpu, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing import context as typing_context
from numba.core.typing import templates

from .arithmetic import at_least, at_most
from .counting import LOWERINGS
from .target import Target
from .values import emitting, target


class _Context(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401 - they register themselves

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        own = isinstance(function, str) and LOWERINGS.get((function, signature.args))
        if own:
            return lambda builder, arguments: own(self, builder, signature, arguments)
        return super().get_function(function, signature, _firstcall)

    def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
        # A string is only ever a compile-time argument of a staged function.
        return self.get_dummy_value() if isinstance(value, str) else super().get_constant_generic(builder, kind, value)

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        """Kernels allocate nothing, so they do not link Numba's runtime."""


class _TypingContext(typing_context.BaseContext):
    def install_registry(self, registry: Any, *arguments: Any, **keywords: Any) -> None:
        # Kernels call no methods, and merely installing one would load all of Numba.
        loader = self._registries.setdefault(registry, templates.RegistryLoader(registry))
        for attributes in loader.new_registrations("attributes"):
            if not issubclass(attributes, templates._OverloadAttributeTemplate):
                self.insert_attributes(attributes(self))
        super().install_registry(registry, *arguments, **keywords)


@functools.cache
def context() -> _Context:
    return _Context(_TypingContext())


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("zenjit")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


class Library:
    """Takes the place of Numba's code library, and only collects the text of IR modules."""

    recorded_timings = None

    def __init__(self) -> None:
        self.codegen = context().codegen()
        self.modules: dict[str, str] = {}
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> ir.Module:
        return ir.Module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        module.triple = target().triple
        self.modules[module.name] = str(module)

    def add_linking_library(self, library: Library) -> None:
        self.modules.update(library.modules)


@functools.cache
def lowered(function: Callable[..., Any], kinds: tuple[Any, ...], tier: Target) -> Any:
    """Numba's result for the function with these argument types; its `library` is a `Library`."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt = False
    flags.error_model = "numpy"  # no checks for division by zero, so no exceptions
    # Numba's own min and max are functions that it would compile apart.
    names = function.__globals__ | {"min": at_most, "max": at_least}
    function = FunctionType(function.__code__, names, closure=function.__closure__)
    with global_compiler_lock, emitting(None, tier):
        contexts = context().typing_context, context()
        return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, Library(), _Pipeline)
