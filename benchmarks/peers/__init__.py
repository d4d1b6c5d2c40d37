"""The other engines, a module each, with a function for each of the `benchmarks.jobs` that it can do."""
