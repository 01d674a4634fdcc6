"""The package as users install it, and its limits under a memory cap."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_runs_from_a_read_only_install(tmp_path):
    site, cache = tmp_path / "site", tmp_path / "cache"
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (package,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, package)
    assert (site / "pmjoint" / "py.typed").exists()
    # Permissions do not stop root, but a file in the cache folder's place does.
    for module in list(site.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(cache)}
    environment.pop("NUMBA_CACHE_DIR", None)
    done = python(ROOT / "examples" / "pbc.py", cwd=tmp_path, env=environment)
    assert "All checks passed" in done.stdout
    assert "transplanted_coef[value(bili)]" in done.stdout
    assert "Compiling" in done.stderr
    assert sys.platform != "linux" or list(cache.rglob("*.nbi"))


CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
import pytest
import pmjoint as pj
from tests.cases import CASES
from tests.studies import fixed

case = CASES["two markers"]
model = case.model()
many = model.with_study(model.simulate(case.truth, 0, subjects=20_000))
fit, subjects = fixed(many, case.truth), many.study.subjects[["id", "x"]]
thousands = pj.Fit(many, fit.idata.isel(draw=[0] * 5000))
times = [step / 20 for step in range(99)]
for request in (
    lambda: model.log_likelihood(case.truth, pj.GaussHermite(50)),
    lambda: many.fit("sampled", draws=5000),
    lambda: thousands.add_subjects(),
    lambda: thousands.predict_risk(None, subjects, landmark=0, times=times, return_draws=True),
    lambda: model.simulate(case.truth, subjects=10**9),
):
    with pytest.raises(pj.SpecificationError, match="limit|from 1 to"):
        request()
at_the_limit = model.log_likelihood(case.truth, pj.MonteCarlo(100_000))
print((at_the_limit - model.log_likelihood(case.truth)).abs().max())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")
def test_limits_hold_under_a_memory_cap():
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert float(python("-c", CAPPED, cwd=ROOT, env=environment).stdout) < 0.02


STALE = """
from tests.cases import CASES
case = CASES["poisson"]
print(case.model().log_likelihood(case.truth).sum())
"""


def test_a_change_to_any_compiled_file_compiles_again(tmp_path):
    for folder in ("pmjoint", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    before = float(python("-c", STALE, cwd=tmp_path).stdout)
    assert "Compiling" not in python("-c", STALE, cwd=tmp_path).stderr
    # One file that the kernel calls, and one that only families do. Neither is cached itself.
    for name, old, new in [
        ("_kernel/nodes.py", "    return result\n", "    return result + 1.0\n"),
        ("special.py", "series - log(product)", "series - log(product) - 100.0"),
    ]:
        (path,) = tmp_path.glob(f"pmjoint/**/{name}")
        path.write_text(path.read_text().replace(old, new))
    subjects, counts = 6, 10
    after = float(python("-c", STALE, cwd=tmp_path).stdout)
    assert after == pytest.approx(before + subjects + 100 * counts)
