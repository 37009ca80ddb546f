"""JAX's threads do not survive a fork, so a child that used them would wait for ever."""

import os
from typing import Any

import jax

_compiled_in: int | None = None


def _note_process(event: str, duration_secs: float, **details: Any) -> None:
    global _compiled_in
    if event == "/jax/core/compile/backend_compile_duration":
        _compiled_in = os.getpid()


jax.monitoring.register_event_duration_secs_listener(_note_process)


def refuse_if_forked() -> None:
    if _compiled_in not in (None, os.getpid()):
        raise RuntimeError(
            "this process was forked after JAX had started its threads, so it would hang. Start workers with "
            'multiprocessing.get_context("spawn"), or use jaxel.fit_many'
        )
