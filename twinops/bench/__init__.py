"""The workloads that `twinops bench` and `benchmarks/` time, each on twinops and on its peers."""
