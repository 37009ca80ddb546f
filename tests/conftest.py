import contextlib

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
