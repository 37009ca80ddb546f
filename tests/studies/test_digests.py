"""Stored results are reused exactly when nothing that decides them has changed."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pandas as pd
import pytest

import jaxel
from jaxel.studies.running import identity
from tests.studies.pieces import OWN, config

STUDY = config(
    'function = "mine:analyse"\ntraced = false\nmeasures = ["mean"]',
    data='function = "mine:draw"\ntraced = false',
    replications=3,
)
# The module keeps no name for what it has read, so each case must be found where it is held.
HEAD = """
import collections, dataclasses, enum, functools, importlib, json, os, pathlib, types
import jax, numpy as np, pandas as pd, scipy.stats
def read(): return json.loads(pathlib.Path(__file__).with_name("k.json").read_text())["k"]
def draw(key, n): return np.zeros(n)
def analyse(key, x): return {"estimate": float(value())}
"""
HOLDERS = {
    "dict": "HELD = {'a': [{'k': read()}]}\ndef value(): return HELD['a'][0]['k']",
    "number": "HELD = read()\ndef value(): return HELD",
    "environment": "HELD = os.environ['JAXEL_TEST_K']\ndef value(): return HELD",
    "set": "HELD = {str(read())}\ndef value(): return min(HELD)",
    "text array": "HELD = np.array([str(read())])\ndef value(): return HELD[0]",
    "shape": "HELD = np.zeros(2).reshape(read(), -1)\ndef value(): return len(HELD)",
    "frame": "HELD = [pd.DataFrame({'k': [read()]})]\ndef value(): return HELD[0].k[0]",
    "categories": "HELD = pd.Series(['a'], dtype=pd.CategoricalDtype(['a', 'b'][: read()]))\n"
    "def value(): return len(HELD.cat.categories)",
    "jax array": "HELD = jax.device_put(np.array(read()))\ndef value(): return HELD",
    "attribute": "HELD = types.SimpleNamespace(k=read())\ndef value(): return HELD.k",
    "slots": "@dataclasses.dataclass(slots=True)\nclass Own: k: int\nHELD = Own(read())\n"
    "def value(): return HELD.k",
    "unpicklable": "class Own:\n    __slots__, __reduce__ = ['k'], None\nHELD = Own()\nHELD.k = read()\n"
    "def value(): return HELD.k",
    "class": "class HELD: k = read()\ndef value(): return HELD.k",
    "closure": "value = (lambda k: lambda: k)(read())",
    "default": "def value(k=read()): return k",
    "partial under a cache": "value = functools.cache(functools.partial(int, read()))",
    "chosen lambda": "value = [lambda: 1, lambda: 2][read() - 1]",
    "frozen distribution": "HELD = scipy.stats.norm(read())\ndef value(): return HELD.mean()",
    "unnamed global": "globals().update({'HELD': read()})\ndef value(): return globals()['HE' + 'LD']",
    "sibling": "import sibling\ndef value(): return sibling.HELD",
    "sibling imported on a call": "def value():\n    import sibling\n    return sibling.HELD",
    "sibling imported by text": "other = importlib.import_module('sibling')\ndef value(): return other.HELD",
}
SIBLING = "import os\nHELD = int(os.environ['JAXEL_TEST_K'])"


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_value_read_at_import_is_part_of_the_study(holder, run, folder, tmp_path, monkeypatch, caplog):
    def study(k, replications):
        monkeypatch.setenv("JAXEL_TEST_K", str(k))
        (tmp_path / "k.json").write_text(json.dumps({"k": k}))
        text = STUDY.replace("replications = 3", f"replications = {replications}")
        return run(text, mine_py=HEAD + HOLDERS[holder], sibling_py=SIBLING)["value"].item()

    assert study(1, 3) == study(1, 5) == 1
    assert not caplog.messages
    assert study(2, 5) == 2
    changed = (
        "sibling.HELD" if "sibling" in holder else "mine.HELD" if "HELD" in HOLDERS[holder] else "mine.value"
    )
    assert f"a change in {changed}." in caplog.text
    earlier = jaxel.load(max(folder.glob("earlier/*"))).summary
    assert (earlier["value"].item(), earlier["replications"].item()) == (1, 5)


RESTLESS = """
import logging, random, re, threading, time
import jaxel, numpyro.distributions, sibling
from scipy.stats import norm
from numpy.random import normal

STARTED, PROCESS = time.time(), os.getpid()
HERE = pathlib.Path(__file__).parent
WORDS = {"alpha", "beta", "gamma", ("delta", frozenset({"x", "y"})), frozenset("pq"), frozenset("rs")}
Colour = enum.Enum("Colour", "RED GREEN")
class Node:
    def __init__(self, name): self.name, self.links = name, set()
    @property
    def has_vowel(self): return self.name in {"a", "e", "i"}
NODES = list(map(Node, "abcde"))
for node in NODES:
    node.links.update(NODES)
HELD = [
    HERE / "x", str(HERE), WORDS, Colour.RED, NODES, object(), threading.Lock(), logging.getLogger("mine"),
    re.compile("a"), norm(1, 2), normal, random.random, np.random.default_rng(1), jax.random.key(1),
    jax.jit(lambda x: x), jax.vmap(jax.numpy.sin), jax.grad(lambda x: x), numpyro.distributions.Gamma(2.0),
    jaxel.ETEL(), jaxel.Model(lambda t, x: x - t, np.arange(5.0), 0.0), collections.defaultdict(list),
    pd.DataFrame({"a": ["x", None], "b": pd.to_datetime(["2020", "2021"], utc=True)}).set_index(["a", "b"]),
    np.ma.masked_invalid([1, np.nan]), (x for x in "ab"),
]
CACHE = {}
@functools.cache
def value():
    CACHE[time.time()] = sibling.CACHE[time.time()] = len(HELD)
    return 1
"""


def test_the_same_study_has_the_same_id_in_any_run_process_or_folder(run, folder, tmp_path, caplog):
    # The truth's module is first needed after the others have run.
    text = STUDY.replace("truth = 0", 'truth = "late:truth"').replace('"mean"', '"bias"')
    late = "from sibling import CACHE\ndef truth(): return 1"
    run(text, mine_py=HEAD + RESTLESS, sibling_py="CACHE = {}", late_py=late)
    run(text)
    assert not caplog.messages
    assert not (folder / "earlier").exists()

    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    code = """
        from pathlib import Path
        from jaxel.studies.run import plan
        print(plan([Path("study.toml")], Path("out"))[0].manifest.digests)
    """
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(jaxel.__file__).parents[1])}
    printed = subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(code)], cwd=moved, env=environment
    )
    assert printed.decode().strip() == str(jaxel.load(folder).manifest.digests)


@pytest.mark.parametrize("way", ["on the path", "added to the path", "in a bare folder"])
def test_a_module_elsewhere_is_read_afresh(way, run, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "sibling.py").write_text(SIBLING)
    monkeypatch.syspath_prepend(elsewhere if way == "on the path" else tmp_path / "absent")
    line = {
        "on the path": "import sibling",
        "added to the path": f"import sys; sys.path.append({str(elsewhere)!r}); import sibling",
        "in a bare folder": "from elsewhere import sibling",
    }[way]
    for k in 1, 2:
        monkeypatch.setenv("JAXEL_TEST_K", str(k))
        assert run(STUDY, mine_py=f"{HEAD}{line}\ndef value(): return sibling.HELD")["value"].item() == k


def test_jaxels_source_is_part_of_the_study(run, folder, tmp_path, monkeypatch, caplog):
    copy = shutil.copytree(
        Path(jaxel.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    began, source = time.time(), identity.VERSIONS["jaxel's source"]
    assert identity.digest_of_source(copy, began) == source
    with (copy / "dual" / "newton.py").open("a") as stream:
        stream.write("\n")
    edited = identity.digest_of_source(copy, time.time())
    assert len({source, edited, identity.digest_of_source(copy, imported_at=began - 1)}) == 3

    run(STUDY, mine_py=HEAD + "def value(): return 1")
    monkeypatch.setitem(identity.VERSIONS, "jaxel's source", edited)
    run(STUDY)
    assert "a change in jaxel's source." in caplog.text
    assert len(list(folder.glob("earlier/*/*.parquet"))) == 1


def test_results_of_the_first_release_are_kept_whole(run, folder, caplog):
    old = jaxel.load(released := Path(__file__).parent / "format_1")
    shutil.copytree(released, folder)
    run(old.manifest.config, own_py=OWN)
    assert "a change in jaxel" in caplog.text
    (kept,) = folder.glob("earlier/*")
    assert {path.name: path.read_bytes() for path in kept.iterdir()} == {
        path.name: path.read_bytes() for path in released.iterdir()
    }
    pd.testing.assert_frame_equal(jaxel.load(kept).summary, old.summary)
    assert len(jaxel.load(folder).replications) == 100
