"""A function for each picture. They read results, and compute no statistics."""
