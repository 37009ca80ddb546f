"""A study's files. Reading them needs neither its config nor JAX."""
