"""The benchmarks of the `fusium` command. docs/performance.md gives their method."""
