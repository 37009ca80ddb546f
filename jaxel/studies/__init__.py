"""Simulation studies and single analyses, run from config files."""
