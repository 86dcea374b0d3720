"""Times gnnsparse against its fastest peers and checks every result. Run ``python -m benchmarks --help``."""
