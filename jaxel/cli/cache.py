"""Looking after the folder of compiled code.

JAX never replaces an entry that a kill has cut short. Its own size limit keeps a second file for each entry,
and nothing more is stored once one of those is missing.
"""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

LARGEST_CACHE = 500 * 10**6  # Bytes.

_ENTRIES = "*-cache"
_FAULT = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]*)'")


def trim(folder: Path) -> None:
    """Removes the entries that were read longest ago, until the rest are within the limit."""
    with contextlib.suppress(OSError):  # The folder is read-only, or another command is trimming it.
        entries, total = {path: path.stat() for path in folder.glob(_ENTRIES)}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_atime):
            if (total := total + entries[path].st_size) > LARGEST_CACHE:
                path.unlink()


def replace_damaged_entries(folder: Path) -> None:
    """JAX warns of such an entry and compiles afresh. It stores the result if the entry has gone by then."""
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if (fault := _FAULT.match(str(message))) is None:
            show_others(message, *details, **more)
        elif fault[1] == "reading":
            with contextlib.suppress(OSError):
                for path in folder.glob(f"{fault[2]}-{_ENTRIES}"):  # The warning names only the function.
                    path.unlink(missing_ok=True)

    warnings.showwarning = show
    warnings.filterwarnings("always", _FAULT.pattern)
