"""Textbook numerical methods, each written once. They run under a JAX trace or on the host."""
