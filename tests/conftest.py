import contextlib
import textwrap

import jax
import pytest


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
