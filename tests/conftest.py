import contextlib
import gc
import os
import textwrap
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxel.runtime.compiling import usage_of

# Most of the suite's time is spent compiling. On the oldest JAX, which runs all of it, trade speed for that.
HURRIED = jax.__version_info__ < (0, 11)
if HURRIED:
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("long", max_examples=3000, **_SETTINGS)
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, **_SETTINGS)
hypothesis.settings.load_profile("quick")

# Tracing makes millions of lasting objects, which Python would scan again and again.
gc.set_threshold(200_000, 50, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    for item in items:
        if any(line in item.nodeid for line in lines if line):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _unoptimised_where_the_data_are_small(request):
    small = request.path.parent.name in ("dual", "search", "models", "inference", "npmle", "plots")
    small |= request.path.stem == "test_docs"
    small &= request.path.stem != "test_many" and "bootstrap" not in request.node.name
    jax.config.update("jax_disable_most_optimizations", HURRIED and small)


@pytest.fixture(autouse=True)
def _room_for_compiled_code():
    """The library releases only its own code, and the tests compile much besides."""
    from jaxel.runtime import mappings

    if mappings.share_in_use() > mappings.CROWDED - 0.1:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _no_earlier_calls():
    """Lest another test's calls decide when this one's search is compiled whole."""
    usage_of.cache_clear()


@pytest.fixture
def x64():
    """For tests that trace in float64. All others run with JAX's default, as most users do."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A context manager whose value is a list with an entry for each compilation inside it."""

    @contextlib.contextmanager
    def record():
        seen = []

        def listener(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    return record


@pytest.fixture
def write_config(tmp_path):
    """Writes `study.toml`, and other files beside it given as `name_extension=text`."""

    def write(text, **files):
        for name, content in files.items():
            (tmp_path / ".".join(name.rsplit("_", 1))).write_text(textwrap.dedent(content), encoding="utf-8")
        (path := tmp_path / "study.toml").write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write
