"""Where each replication's data come from, and what is true of them."""
