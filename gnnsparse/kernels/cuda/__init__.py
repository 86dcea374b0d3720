"""Compiles the sources in csrc/cuda at first use and launches them. NVIDIA's bindings load only then."""
