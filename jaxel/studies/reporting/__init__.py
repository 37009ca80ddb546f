"""Measures, tables and the report, from the stored files alone."""
