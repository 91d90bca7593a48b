"""Recording zenjit's own calls. `import zenjit` imports this, so all that reports on them is imported on use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ...dispatch.runtime import tracing
from .log_lines import log_line

if TYPE_CHECKING:
    from .summary import Summary


class Profile:
    """The calls made within `with profile()`, by every thread. `records` has one `Record` for each, in order."""

    def __init__(self) -> None:
        self.records: list[tracing.Record] = []

    def summary(self, top: int = 20) -> Summary:
        """The `top` costliest operators and shapes, as text that a notebook shows as tables."""
        from .summary import summarize

        return summarize(self.records, top)

    def plot(self, top: int = 12, *, ax: Any = None) -> Any:
        """A bar chart of the `top` costliest shapes, as a matplotlib figure."""
        from .summary import plot

        return plot(self.records, top, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the log that `ZENJIT_VERBOSE` would have, for `zenjit profile`."""
        with open(path, "w", encoding="utf-8") as out:
            out.writelines(map(log_line, self.records))

    def __repr__(self) -> str:
        return f"<zenjit profile of {len(self.records):,} call(s)>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every zenjit call, by any thread, in a block: `with zj.profile() as p: ...`.

    - `p.records`: for each call, its `op`, `shapes`, `dtypes`, `kernel`, `isa`, `threads`, `seconds`, `flops` and more.
    - `p.summary(top=20)`: tables of the `top` costliest operators and shapes.
    - `p.plot(top=12, *, ax=None)`: those shapes as a matplotlib figure, drawn on the axes `ax` if given.
    - `p.save(path)`: write a log for `zenjit profile`.
    """
    recorded = Profile()
    with tracing.listening(recorded.records.append):
        yield recorded
