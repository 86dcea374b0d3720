from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from gnnsparse.kernels import cpu
from gnnsparse.kernels.cuda import compiler

pytest_plugins = ["dataset_fixtures", "training_fixtures"]

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
INSTRUCTION_SETS = ["portable", "avx2", "avx512"]

settings.register_profile(
    "quick", max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("hunt", settings.get_profile("quick"), max_examples=1000, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests past 32 bits")


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("huge"):
        pytest.skip("needs about 60 GB on its device; enable it with --huge")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip(f"the real graphs are not in {REAL_DATA}")
    return REAL_DATA


@pytest.fixture(scope="session")
def nvrtc():
    """Skips only with a torch that has no CUDA. With any other, a missing NVRTC is a packaging error."""
    try:
        compiler.get_nvrtc_version()
    except RuntimeError:
        if torch.version.cuda:
            raise
        pytest.skip("needs a CUDA build of torch, or the nvrtc extra")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def _select_backend(request):
    if request.param == "cuda":
        yield "cuda"
        return
    if request.param not in cpu.INSTRUCTION_SETS:
        pytest.skip(f"this processor lacks {request.param}")
    cpu.use_instruction_set(request.param)
    yield "cpu"
    cpu.use_instruction_set(cpu.INSTRUCTION_SETS[-1])


@pytest.fixture(params=[*INSTRUCTION_SETS, CUDA])
def backend(request):
    """A device. On the CPU, the test runs once for each instruction set."""
    yield from _select_backend(request)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu_backend(request):
    yield from _select_backend(request)


@pytest.fixture
def set_threads():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)
