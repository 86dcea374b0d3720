"""Differentiable operations on (pattern, value), one per file, each with its validation, dtype rule and gradient."""
