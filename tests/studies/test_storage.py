import errno
import functools
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxel
from jaxel.studies.running.cell import Cell
from jaxel.studies.running.trial import raw_keys
from jaxel.studies.storage import shards
from tests.studies.pieces import FIRST, FIRST_NUMPY, NUMPY_DATA, OWN, assert_within_error, config

PLAIN = config(FIRST_NUMPY, data=NUMPY_DATA)


@pytest.fixture
def computed(monkeypatch):
    """The replications that are run, as (grid values, index)."""
    seen, run = [], Cell.run

    def recording(cell, first, end, *others):
        seen.extend((*cell.point.values(), index) for index in range(first, end))
        return run(cell, first, end, *others)

    monkeypatch.setattr(Cell, "run", recording)
    return seen


@pytest.mark.parametrize("data", ['function = "own:simulate"', NUMPY_DATA])
def test_traced_and_numpy_analyses_see_the_same_data(data, run, folder):
    summary = run(config(FIRST_NUMPY, FIRST_NUMPY, FIRST, data=f"{data}\nshift = 5"), own_py=OWN)
    rows = jaxel.load(folder).replications
    assert rows["replication"].tolist() == list(range(300))
    assert rows["0/theta/estimate"].nunique() == 300
    for other in "1", "2":
        np.testing.assert_array_equal(rows["0/theta/estimate"], rows[f"{other}/theta/estimate"])
    assert_within_error(summary, 5)


def test_draws_depend_on_the_index_alone(run, folder, tmp_path):
    run(config(FIRST, replications=100), own_py=OWN)
    run(config(FIRST, replications=250), out=tmp_path / "other", chunk=7, workers=3)
    few, more = (jaxel.load(one).replications for one in (folder, tmp_path / "other"))
    pd.testing.assert_frame_equal(more[:100], few)
    again = jaxel.replay(tmp_path / "study.toml", 217)
    assert again.values["value"].item() == again.data[0] == more["0/theta/estimate"][217]


def test_keys_do_not_wrap_at_two_to_the_32(x64):
    keys = [raw_keys(seed, index) for seed in (1, 1 + 2**32) for index in (5, 5 + 2**32, 5 * 2**32)]
    assert len(np.unique(np.vstack(keys), axis=0)) == 18


def test_cells_that_differ_in_numbers_share_code(run, compilations):
    def study(shifts):
        grid = f"data.shift = {shifts}\ndata.doubled = [0, 1]"
        text = config('function = "own:first"\nmeasures = ["bias", "sd"]', grid=grid, truth='"shift"')
        return run(text.replace("own:simulate", "own:branching"), own_py=OWN)

    study([1, 2])
    with compilations() as seen:
        summary = study([3, 4.5, 6, 7, 8])
    assert len(seen) == 2  # `doubled` is needed while tracing.
    assert_within_error(summary, [0, 1, 0, 2] * 5)


def test_more_cells_and_replications_reuse_what_is_done(run, computed, tmp_path):
    run(config(FIRST_NUMPY, data=NUMPY_DATA, replications=50, grid="data.shift = [1]"), own_py=OWN)
    larger = config(FIRST_NUMPY, data=NUMPY_DATA, replications=80, grid="data.shift = [0, 1]")
    summary = run(f'title = "Retitled"\n{larger}')
    assert sorted(computed) == [(shift, index) for shift in (0, 1) for index in range(80)]
    pd.testing.assert_frame_equal(summary, run(larger, out=tmp_path / "fresh"), rtol=1e-13)


def test_fewer_replications_lose_none(run, folder, computed):
    whole = run(PLAIN, own_py=OWN)
    assert (
        run(PLAIN.replace("300", "100"))["replications"].item() == len(jaxel.load(folder).replications) == 100
    )
    computed.clear()
    pd.testing.assert_frame_equal(run(PLAIN), whole)
    assert not computed


@pytest.mark.parametrize("edited", ["config", "function", "imported", "file"])
def test_a_change_never_mixes_with_old_results_or_destroys_them(edited, run, folder, computed):
    def study(change):
        step = {name: 9 * (name == change) for name in ("config", "function", "imported", "file")}
        code = f"""
            from helper import STEP
            def f(key, x, step): return dict(estimate=x.max() + step + STEP + {step["function"]})
        """
        text = config(
            f'function = "mine:f"\ntraced = false\nstep = {step["config"]}\nmeasures = ["mean"]',
            data='file = "x.csv"\nresample = true',
        )
        table = f"x\n{1 + step['file']}\n{2 + step['file']}\n"
        return run(text, mine_py=code, helper_py=f"STEP = {step['imported']}", x_csv=table)

    before, after = study(None), study(edited)
    np.testing.assert_allclose(after["value"], before["value"] + 9)
    (earlier,) = folder.glob("earlier/*")
    pd.testing.assert_frame_equal(jaxel.load(earlier).summary, before)
    assert len(pd.concat(map(pd.read_parquet, folder.glob("*.parquet")))) == 300
    computed.clear()
    pd.testing.assert_frame_equal(study(None), before)
    assert not computed


def test_a_full_disk_at_any_write_loses_nothing(run, tmp_path, monkeypatch):
    text, fsync = config(FIRST_NUMPY, data=NUMPY_DATA, replications=40), os.fsync
    expected = run(text, own_py=OWN, chunk=10)
    monkeypatch.setattr(shards, "_MOST_ROWS", 10)
    for room in range(9):  # The manifest, four shards and four summaries.
        writes, out = iter(range(room)), tmp_path / str(room)

        def filling(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", filling)
        with pytest.raises(OSError, match=r"No space left.*resumes"):
            run(text, out=out, chunk=10)
        assert not list(out.rglob("*.partial"))
        monkeypatch.setattr(os, "fsync", fsync)
        pd.testing.assert_frame_equal(run(text, out=out, chunk=10), expected, check_exact=True)


def test_a_damaged_shard_is_computed_again(run, folder, computed):
    expected = run(PLAIN, own_py=OWN)
    (shard,) = folder.glob("*.parquet")
    shard.write_bytes(shard.read_bytes()[:-9])
    assert jaxel.load(folder).summary["replications"].item() == 0
    pd.testing.assert_frame_equal(run(PLAIN), expected)
    assert len(computed) == 600


@pytest.mark.parametrize("numbered", [range(3), range(1, 4)])
def test_the_parts_of_a_job_array_merge(numbered, run, folder, computed, tmp_path):
    text = config(FIRST_NUMPY, data=NUMPY_DATA, replications=101, grid="data.shift = [0, 1]")
    for part in reversed(numbered):
        run(text, own_py=OWN, shard=f"{part}/3")
    assert not (folder / "summary.csv").exists()
    merged = run(text)
    assert sorted(computed) == [(shift, index) for shift in (0, 1) for index in range(101)]
    pd.testing.assert_frame_equal(merged, run(text, out=tmp_path / "whole"), check_exact=True)


def test_a_second_run_waits_for_the_first(run, folder, computed, tmp_path):
    from jaxel.studies.storage.folder import sole_run

    expected = run(PLAIN, own_py=OWN, out=tmp_path / "first")
    second = threading.Thread(target=jaxel.run, args=(tmp_path / "study.toml", tmp_path / "out"))
    with sole_run(folder, on_waiting=pytest.fail):
        second.start()
        second.join(0.5)
        shutil.copytree(
            tmp_path / "first" / "study", folder, ignore=lambda *_: [".locks"], dirs_exist_ok=True
        )
    second.join()
    assert len(computed) == 300
    pd.testing.assert_frame_equal(jaxel.load(folder).summary, expected)


def test_a_folder_that_is_not_ours_or_is_newer_is_left_alone(run, folder):
    folder.mkdir(parents=True)
    (folder / "summary.csv").write_text("mine")
    with pytest.raises(ValueError, match="does not hold a study's results"):
        run(PLAIN, own_py=OWN)
    (folder / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="needs a newer release"):
        run(PLAIN)
    assert (folder / "summary.csv").read_text() == "mine"


def test_results_in_format_1_open_whole():
    """The folder was written by the first release, and must never be regenerated."""
    folder = Path(__file__).parent / "format_1"
    results = jaxel.load(folder)
    stored = pd.read_csv(folder / "summary.csv", dtype={"analysis": str})
    pd.testing.assert_frame_equal(results.summary, stored, check_dtype=False, rtol=1e-9)
    assert len(results.replications) == 100
    assert results.failures["replications"].sum() == (results.replications["fragile/status"] > 1).sum() > 0


def test_a_file_system_without_locks_serves_or_says_so(run, monkeypatch):
    def fail(code, *arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", functools.partial(fail, errno.ENOLCK))  # As NFS may.
    with pytest.raises(OSError, match="No locks available"):
        run(config(FIRST), own_py=OWN)
    monkeypatch.setattr("fcntl.flock", functools.partial(fail, errno.ENOSYS))  # As Lustre may.
    assert run(config(FIRST))["replications"].item() == 300
