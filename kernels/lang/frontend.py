"""Numba's front end, cut down to what kernels use: it types a Python function and lowers it to LLVM IR.

Its back end is left out, since that compiles every helper apart and always for the host CPU. So are its libraries
for NumPy, lists and strings, whose loading would take longer than compiling a whole product.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba.core import compiler, cpu, typed_passes, types, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing import context as typing_context
from numba.core.typing import templates

from ..simd.targets import Target, builder, emitting, target
from .folding import FoldConstants, Folder
from .kinds import at_run_time, from_numba, to_numba
from .loops import mark_unrolled
from .staging import StagedCall, is_rehearsing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DIVISIONS = {f: StagedCall(f) for f in (operator.floordiv, operator.ifloordiv, operator.mod, operator.imod)}


class _Context(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, numbers, tupleobj  # noqa: F401 - they register themselves

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        if signature.args == (types.int64, types.int64):  # so that both kinds of function divide in one way
            function = _DIVISIONS.get(getattr(function, "typing_key", function), function)
        if isinstance(function, StagedCall):

            def lower(into: Any, arguments: Any, where: Any = None) -> Any:
                into.where = where  # for the checks that report a line
                return function.lower(into, signature, arguments)

            return lower
        return super().get_function(function, signature, _firstcall)

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        mark_unrolled(module)  # and unlike Numba, link no runtime: kernels allocate nothing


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
    def __init__(self, folder: Callable[..., Folder], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.folder = folder

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("zenjit")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            FoldConstants,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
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


def lowered(function: Callable[..., Any], kinds: tuple[Any, ...], tier: Target, folder: Any = Folder) -> Any:
    """Numba's result for the function with these argument types; its `library` is a `Library`."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt = False
    flags.error_model = "numpy"  # no checks for division by zero, so no exceptions
    with global_compiler_lock, emitting(None, tier):
        contexts = context().typing_context, context()
        pipeline = functools.partial(_Pipeline, folder)
        return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, Library(), pipeline)


_lowered = functools.cache(lowered)


def routine(function: _Function) -> _Function:
    """A function with run-time loops and branches. Numba compiles it once for each set of types, to be inlined.

    Its keyword-only parameters are constants. Numbers given to the others are known only at run time.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def invoke(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords)
        given.apply_defaults()
        kinds, values = zip(*map(to_numba, [*map(at_run_time, given.args), *given.kwargs.values()]), strict=True)
        result = _lowered(function, kinds, target())
        if not is_rehearsing():
            context().active_code_library.add_linking_library(result.library)
        _, value = context().call_internal_no_propagate(builder(), result.fndesc, result.signature, values)
        return from_numba(result.signature.return_type, value)

    return cast(_Function, invoke)
