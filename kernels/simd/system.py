"""Calls and atomics: what kernels need to reach one another, and the thread pool to reach its workers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from .memory import address
from .targets import builder
from .values import I64, Pointer, Scalar, Value, as_value


def _word(value: Any) -> Any:
    return (address(value) if isinstance(value, Pointer) else as_value(value, "int64")).ir


def call_c(function: Any, *arguments: Any) -> Scalar:
    """Call the C function at an address with integers and pointers."""
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    callee = builder().inttoptr(_word(function), kind.as_pointer())
    return Value(builder().call(callee, [_word(argument) for argument in arguments]), "int64")


def atomic_load(word: Pointer) -> Scalar:
    return Value(builder().load_atomic(word.typed(I64), "seq_cst", 8), "int64")


def atomic_store(word: Pointer, value: Any) -> None:
    """Whoever reads this value also sees all earlier stores. Later loads may pass it."""
    builder().store_atomic(_word(value), word.typed(I64), "release", 8)


def atomic_replace(word: Pointer, expected: Any, value: Any) -> Scalar:
    """Store the value if the word is as expected, and return whether it was."""
    outcome = builder().cmpxchg(word.typed(I64), _word(expected), _word(value), "seq_cst", "seq_cst")
    return Value(builder().extract_value(outcome, 1), "bool")


def atomic_swap(word: Pointer, value: Any) -> Scalar:
    return Value(builder().atomic_rmw("xchg", word.typed(I64), _word(value), "seq_cst"), "int64")


def atomic_add(word: Pointer, value: Any) -> Scalar:
    """Add, and return what was there."""
    return Value(builder().atomic_rmw("add", word.typed(I64), _word(value), "seq_cst"), "int64")
