"""What every verb shares: statuses, the precision boundary, padding and the use of cores."""
