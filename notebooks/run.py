"""Execute the notebooks in this folder.

python notebooks/run.py [NAME ...]    all of them, or the named ones, storing the new outputs
python notebooks/run.py --quick       those that download nothing, leaving the files as they are
"""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

FOLDER = Path(__file__).resolve().parent
CELL_SECONDS = 1800  # enough to download a model


def downloads(notebook: nbformat.NotebookNode) -> bool:
    return any("download" in cell.metadata.get("tags", ()) for cell in notebook.cells)


def worth_keeping(output: nbformat.NotebookNode) -> bool:
    """Not warnings and download bars, which hold local paths, nor the blank that a line of progress leaves."""
    if output.output_type == "stream":
        return output.name == "stdout"
    return any(output.data.values()) and "application/vnd.jupyter.widget-view+json" not in output.data


def execute(notebook: nbformat.NotebookNode) -> None:
    client = NotebookClient(notebook, timeout=CELL_SECONDS, record_timing=False, store_widget_state=False)
    client.coalesce_streams = True
    client.execute(cwd=FOLDER)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            sys.stderr.writelines(output.text for output in cell.outputs if output.get("name") == "stderr")
            cell.outputs = list(filter(worth_keeping, cell.outputs))


def main() -> int:
    paths = {path.stem: path for path in sorted(FOLDER.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(description="Execute the notebooks and store their outputs.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(paths)}; by default all")
    parser.add_argument("--quick", action="store_true", help="skip those that download a model, and store nothing")
    args = parser.parse_args()
    names = [Path(name).stem for name in args.names] or list(paths)
    if unknown := [name for name in names if name not in paths]:
        parser.error(f"there is no notebook {unknown[0]!r}; choose from {', '.join(paths)}")
    failures = 0
    for name in names:
        notebook, start = nbformat.read(paths[name], as_version=4), time.perf_counter()
        if args.quick and downloads(notebook):
            print(f"{name}: skipped, since it downloads a model", flush=True)
            continue
        try:
            execute(notebook)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            print(f"{name}: FAILED\n{error}", file=sys.stderr)
            failures += 1
            continue
        if not args.quick:
            paths[name].write_text(nbformat.writes(notebook) + "\n", encoding="utf-8")
        print(f"{name}: ran in {time.perf_counter() - start:.0f} s", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
