"""Settings of the process that shorten the wait for an answer."""

import atexit
import gc
from pathlib import Path

import platformdirs

from jaxel.cli.cache import replace_damaged_entries, trim

_SMALL_WORK = 2**17  # Rows × parameters². Below this, optimising the code takes longer than it saves.


def keep_compiled_code() -> None:
    import jax

    from jaxel.runtime.compat import jax_option

    if (folder := jax_option("jax_compilation_cache_dir")) is None:
        trim(folder := platformdirs.user_cache_path("jaxel"))
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    replace_damaged_entries(Path(folder))


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of lasting objects, which Python would scan again and again."""
    gc.set_threshold(200_000, 50, 100)
    atexit.register(gc.freeze)


def hurry_fit(work: float) -> None:
    """Compiles a small fit roughly."""
    import jax

    jax.config.update("jax_disable_most_optimizations", work < _SMALL_WORK)
