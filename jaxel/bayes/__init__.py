"""Posteriors whose likelihood is an empirical one."""
