"""One module per family of benchmarks. Each defines `cases(full)`, and `bench.cases` finds it here."""
