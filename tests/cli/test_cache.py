import os
import subprocess
import sys

from jaxel.cli import cache

COMPILING = """
import warnings
import jax
from jaxel.cli.startup import keep_compiled_code

keep_compiled_code()
jax.monitoring.register_event_listener(lambda event, **details: print(event))
jax.jit(lambda x: x + 1)(1.0)
warnings.warn("another matter")
"""


def test_an_entry_cut_short_is_replaced_in_silence(tmp_path):
    def reads_the_cache():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", COMPILING], capture_output=True, text=True, env=environment, check=True
        )
        assert ("another matter" in done.stderr, "compilation cache" in done.stderr) == (True, False)
        return "cache_hits" in done.stdout

    assert not reads_the_cache()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert [reads_the_cache(), reads_the_cache()] == [False, True]


def test_the_entries_read_longest_ago_make_room(tmp_path, monkeypatch):
    for name, read_at in {"a-cache": 30, "b-cache": 10, "c-cache": 20, "notes": 0}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (read_at, 0))
    monkeypatch.setattr(cache, "LARGEST_CACHE", 250)
    cache.trim(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes"]
