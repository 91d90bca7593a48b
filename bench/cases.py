"""The table of cases, gathered from bench/families. It imports no peer. `python -m bench.cases` prints it."""

import argparse
import importlib
import pkgutil

from bench import families
from bench.case import Case
from bench.tables import goal


def table(full: bool = False) -> list[Case]:
    """A spread of shapes for every class; with `full`, those and the whole cross product."""
    found: dict[str, Case] = {}
    for module in pkgutil.iter_modules(families.__path__):
        family = importlib.import_module(f"{families.__name__}.{module.name}")
        for case in [*family.cases(False), *(family.cases(True) if full else ())]:
            if found.setdefault(case.id, case) != case:
                raise ValueError(f"two different cases are called {case.id}")
    return list(found.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="List the benchmark cases and their bars.")
    parser.add_argument("--full", action="store_true", help="the whole cross product of shapes")
    for row in table(parser.parse_args().full):
        print(f"{row.id:<60}", ", ".join(goal(bar) for bar in row.bars))
