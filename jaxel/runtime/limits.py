"""The largest problems that are attempted. Larger ones are refused before they can exhaust the machine."""

MOST_COLUMNS = 1000
"""Moments, parameters, and the columns that a formula's factors make. Work grows as their cube."""

_NOT_WORTH_ASKING = 2**27  # Bytes.


def check_columns(count: int, what: str, advice: str = "") -> None:
    if count > MOST_COLUMNS:
        raise ValueError(f"{what}: {count:,} is over the limit of {MOST_COLUMNS:,}{advice and '. '}{advice}")


def check_memory(numbers: float, what: str) -> None:
    """`numbers` is a low estimate of those held at once, so that nothing that could fit is refused."""
    if (needed := 8 * numbers) < _NOT_WORTH_ASKING:
        return
    import psutil  # Most sessions never get here.

    process = psutil.Process()
    room = psutil.virtual_memory().total
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        room = min(room, cap - process.memory_info().vms)
    if needed > room:
        raise ValueError(
            f"{what} would need at least {needed / 1e9:,.1f} GB of memory, and there is {room / 1e9:,.1f} GB"
        )
