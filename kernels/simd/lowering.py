"""Kernels: their calling convention, and their one run through LLVM, for their tier's features and no others."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from .frontend import Library, context, lowered
from .memory import pointer
from .staging import PointerType, from_numba, register, to_numba
from .target import Target
from .values import I64, Pointer, Value, builder, emitting, target

# The annotations of a kernel's parameters, beside int, float and Pointer.
Table = Pointer  # of int64 words
Closure = Pointer  # another kernel with its keyword arguments bound; see `call`


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper with run-time loops. Numba compiles it once for each set of types, and kernels inline it."""

    @functools.wraps(function)
    def invoke(*arguments: Any) -> Any:
        kinds, values = zip(*map(to_numba, arguments), strict=True)
        result = lowered(function, kinds, target())
        if builder().function.name != "rehearsal":
            context().active_code_library.add_linking_library(result.library)
        _, value = context().call_internal_no_propagate(builder(), result.fndesc, result.signature, values)
        return from_numba(result.signature.return_type, value)

    register(invoke, invoke, [(types.VarArg(types.Any),)])
    return invoke


class Kernel:
    """A generated function, as C sees it: `int64 f(int64 *closure, int64 positional...)`.

    Keyword-only parameters are bound when a call is planned, and lie in the closure after the function's address.
    """

    def __init__(self, function: Callable[..., Any], elements: dict[str, str]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function = routine(function)
        self.kinds = {p.name: _numba_type(p, elements) for p in parameters}
        self.keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.floats = {name for name, kind in self.kinds.items() if kind == types.float64}
        self.origin = function.__module__
        self.name: str  # `generator` fills these in
        self.target: Target
        self.for_target: Callable[[Target], Kernel]  # the same spec for another tier of this width

    def module(self, symbol: str) -> Any:
        """The optimized LLVM module."""
        library, entry = Library(), ir.Module(symbol)
        with global_compiler_lock, context().push_code_library(library):
            with emitting(None, self.target):
                self._emit_entry(entry, symbol)
                library.add_ir_module(entry)
            module, *others = map(llvm.parse_assembly, library.modules.values())
            for other in others:
                module.link_in(other)
            return _optimized(module, symbol, self.target)

    def _emit_entry(self, module: ir.Module, symbol: str) -> None:
        positional = len(self.kinds) - len(self.keywords)
        entry = ir.Function(module, ir.FunctionType(I64, [I64] * (1 + positional)), symbol)
        # A call of memcpy in a loop's rare tail would push the whole loop's vectors out of their registers.
        set.update(entry.attributes, ['"no-builtins"', "nounwind"])
        with emitting(ir.IRBuilder(entry.append_basic_block())):
            closure, *words = (Value(argument, "int64") for argument in entry.args)
            words += [pointer(closure, "int64")[1 + i] for i in range(len(self.keywords))]
            arguments = [
                pointer(word, kind.element) if isinstance(kind, PointerType) else word.view(kind.name)
                for word, kind in zip(words, self.kinds.values(), strict=True)
            ]
            result = self.function(*arguments)
            builder().ret(result.to("int64").ir if isinstance(result, Value) else I64(result or 0))

    def object_code(self, symbol: str) -> bytes:
        with global_compiler_lock:
            return target_machine(self.target).emit_object(self.module(symbol))

    def assembly(self) -> str:
        with global_compiler_lock:
            return target_machine(self.target).emit_assembly(self.module(self.name.partition("(")[0]))

    def llvm_ir(self) -> str:
        return str(self.module(self.name.partition("(")[0]))


def _numba_type(parameter: inspect.Parameter, elements: dict[str, str]) -> Any:
    annotation = parameter.annotation.rpartition(".")[2]
    if annotation in ("int", "float"):
        return types.int64 if annotation == "int" else types.float64
    return PointerType(elements.get(parameter.name, "uint8") if annotation == "Pointer" else "int64")


def kernel(**elements: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a kernel. The keywords give the element type of its `Pointer` parameters, by default uint8.

    Its module needs `from __future__ import annotations`, since parameters are typed by their annotations' names.
    """
    return lambda function: Kernel(function, elements)


def generator(make: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Mark a function from a target and a frozen spec to a kernel. The spec's repr names the kernel on disk."""

    @functools.cache
    @functools.wraps(make)
    def generate(tier: Target, *spec: Any) -> Kernel:
        made = make(tier, *spec)
        made.name, made.target = f"{make.__name__}({', '.join(map(repr, spec))})", tier
        made.for_target = lambda other: generate(other, *spec)
        return made

    return generate


@functools.cache
def target_machine(tier: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{feature}" for feature in sorted(tier.machine.features))
    # The small model reaches constants without spending a register. It is known to load on x86 Linux.
    model = {"reloc": "pic", "codemodel": "small"} if tier.x86 and "linux" in tier.triple else {"jit": True}
    cpu = "x86-64" if tier.x86 else "generic"
    return llvm.Target.from_triple(tier.triple).create_target_machine(cpu, features, opt=2, **model)


def _optimized(module: Any, symbol: str, tier: Target) -> Any:
    machine = target_machine(tier)
    module.data_layout = str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != symbol:
            item.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(2)
    # Kernels spell out their vectors and their unrolling; more of either only costs compile time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    tuning.inlining_threshold = 100_000
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    # The loader ends the process on a symbol that it cannot find.
    if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"kernel {symbol} calls {outside}, but a kernel may only use the vocabulary")
    return module
