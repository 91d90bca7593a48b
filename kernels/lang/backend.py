"""A kernel's one run through LLVM, for its tier's features and no others."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from ..simd.targets import Target, builder, emitting
from ..simd.values import I64, Value, as_value
from .closures import Variant
from .frontend import Library, context

compiler_lock = global_compiler_lock  # LLVM is not safe for threads, and users' own @njit functions use it too


@contextmanager
def _compiling() -> Iterator[None]:
    """Collecting garbage meanwhile would take a tenth of the time, and more in a process with many objects."""
    with compiler_lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def object_code(variant: Variant, tier: Target, symbol: str) -> bytes:
    with _compiling():
        return _target_machine(tier).emit_object(_module(variant, tier, symbol))


def assembly(variant: Variant, tier: Target) -> str:
    with _compiling():
        return _target_machine(tier).emit_assembly(_module(variant, tier, variant.kernel.name))


def llvm_ir(variant: Variant, tier: Target) -> str:
    with _compiling():
        return str(_module(variant, tier, variant.kernel.name))


def _module(variant: Variant, tier: Target, symbol: str) -> Any:
    library, own = Library(), ir.Module(symbol)
    entry = ir.Function(own, ir.FunctionType(I64, [I64] * (1 + variant.arity)), symbol)
    # A call of memcpy in a loop's rare tail would push the whole loop's vectors out of their registers.
    set.update(entry.attributes, ['"no-builtins"', "nounwind"])
    with context().push_code_library(library), emitting(ir.IRBuilder(entry.append_basic_block()), tier):
        result = variant.emit(*(Value(argument, "int64") for argument in entry.args))
        builder().ret(as_value(0 if result is None else result, "int64").ir)
        library.add_ir_module(own)
    module, *others = map(llvm.parse_assembly, library.modules.values())
    for other in others:
        module.link_in(other)
    return _optimized(module, symbol, tier, variant.kernel.levels)


@functools.cache
def _target_machine(tier: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{feature}" for feature in sorted({*tier.machine.features, *tier.native.hints}))
    cpu, model = tier.native.cpu, tier.native.code_model
    return llvm.Target.from_triple(tier.triple).create_target_machine(cpu, features, opt=2, **model)


def _optimized(module: Any, symbol: str, tier: Target, levels: tuple[int, ...]) -> Any:
    machine = _target_machine(tier)
    module.data_layout = str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name != symbol:
            item.linkage = "internal"
    for level in levels:
        tuning = llvm.create_pipeline_tuning_options(level)
        # Kernels spell out their vectors and their unrolling; more of either only costs compile time.
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        tuning.inlining_threshold = 100_000
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    # The loader ends the process on a symbol that it cannot find.
    if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"kernel {symbol} calls {outside}, but a kernel may only use the vocabulary")
    return module
