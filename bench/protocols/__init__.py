"""The experiments of docs/results.md. Run one with `python -m bench.protocols NAME`."""
