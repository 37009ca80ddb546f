"""From a formula and a table to design matrices. It knows nothing of models."""
