"""Data sets for node classification: readers, splits and the DataModule."""
