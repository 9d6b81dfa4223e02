"""What benchmarks share: timing, tasks, data sets, small networks and pictures."""
