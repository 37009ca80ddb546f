"""From a config's cells to tallies of their replications, here or on other machines."""
