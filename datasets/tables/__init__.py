"""A user's graph as an edge list, a node table and optionally a feature file."""

from gnnsparse.datasets.tables.loader import load_tables
from gnnsparse.datasets.tables.options import Tables

__all__ = ["Tables", "load_tables"]
