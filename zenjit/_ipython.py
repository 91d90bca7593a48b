"""What zenjit asks of IPython, which it never imports itself."""

from __future__ import annotations

import sys
from typing import Any


def shell() -> Any:
    """The running IPython shell, or None."""
    get = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get() if get else None


def source_name(file: str) -> str:
    """A file as tracebacks name it: a notebook's cell goes by its number."""
    running = shell()
    cell = running and running.compile.format_code_name(file)
    return " ".join(cell) if cell else f'File "{file}"'
