"""Speed and memory against the papers' pipeline and against peers. Run `python -m benchmarks`."""
