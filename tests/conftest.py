import matplotlib
import matplotlib.pyplot as plt
import pytest

from .studies import QUIET, pbc_model

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def competing():
    return pbc_model("pbc_competing")


@pytest.fixture(scope="session")
def marginal(competing):
    return competing.fit("marginal", **QUIET)


@pytest.fixture(scope="session")
def sampled(competing):
    return competing.fit("sampled", **QUIET)
