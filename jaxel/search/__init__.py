"""Minimising a function and following its profile. Nothing here knows of models."""
