"""Calls and atomics: what kernels need to reach one another, and the thread pool to reach its workers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .memory import address
from .staging import local, staged
from .values import I64, Pointer, Value, as_value, builder, instruction, target


def _word(value: Any) -> Any:
    return (address(value) if isinstance(value, Pointer) else as_value(value, "int64")).ir


@staged
def call_c(function: Any, *arguments: Any) -> Value:
    """Call the C function at an address with integers and pointers."""
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    callee = builder().inttoptr(_word(function), kind.as_pointer())
    return Value(builder().call(callee, [_word(argument) for argument in arguments]), "int64")


@staged
def call(closure: Pointer, *arguments: Any) -> Value:
    """Call another kernel, bound to its keyword arguments, with its positional ones."""
    return call_c(closure[0], closure, *arguments)


@staged
def atomic_load(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.typed(I64), "seq_cst", 8), "int64")


@staged
def atomic_swap(word: Pointer, value: Any) -> Value:
    return Value(builder().atomic_rmw("xchg", word.typed(I64), _word(value), "seq_cst"), "int64")


@staged
def atomic_add(word: Pointer, value: Any) -> Value:
    """Add, and return what was there."""
    return Value(builder().atomic_rmw("add", word.typed(I64), _word(value), "seq_cst"), "int64")


@staged
def swap_float_mode(mode: Any = None) -> Value:
    """Set the thread's floating-point control word, and return the old one.

    None is IEEE 754's default: round to nearest, keep subnormals, and trap nothing.
    """
    if target().x86:
        word = local("int32", 1)
        instruction("llvm.x86.sse.stmxcsr", ir.VoidType(), word.ir)
        old = word[0]
        word[0] = 0x1F80 if mode is None else mode
        instruction("llvm.x86.sse.ldmxcsr", ir.VoidType(), word.ir)
        return old.to("int64")
    if target().triple.startswith(("aarch64", "arm64")):
        old = Value(instruction("llvm.aarch64.get.fpcr", I64), "int64")
        instruction("llvm.aarch64.set.fpcr", ir.VoidType(), _word(0 if mode is None else mode))
        return old
    return as_value(0, "int64")


@staged
def fence() -> None:
    """Make streamed stores visible to other threads."""
    if target().x86:
        instruction("llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder().fence("seq_cst")


@staged
def pause() -> None:
    """One turn of a spin loop."""
    if target().x86:
        instruction("llvm.x86.sse2.pause", ir.VoidType())
