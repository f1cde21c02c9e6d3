import numpy as np
import pytest

from engine.runner.devices import open_gpu

MARGIN = 4096  # bytes on each side of an operand


def pytest_collection_modifyitems(items):
    """Work on several streams leaves every later graph of the process slower, so it follows the tests of timing."""
    items.sort(key=lambda item: item.path.name == "test_linear_streams.py")


@pytest.fixture(autouse=True)
def own_tile_cache(tmp_path, monkeypatch):
    """No test finds a winner that another left, or leaves one for the user. Compiled kernels are still shared."""
    monkeypatch.setattr("engine.backends.hgemm.tile_cache.cache_folder", lambda: tmp_path)


@pytest.fixture
def short_sustained_load(monkeypatch):
    for name in ("sustained._COLD_START_S", "sustained._WARM_START_S", "sustained._WINDOW_S"):
        monkeypatch.setattr(f"engine.gpu.{name}", 0.0)
    monkeypatch.setattr("engine.gpu.sustained._ROUND_US", 5000)
    monkeypatch.setattr("engine.cuda.power.LEAST_WINDOW_S", 0.0)


@pytest.fixture(autouse=True)
def short_load_on_a_shared_gpu(request):
    """Only a test that has the GPU to itself can learn anything from a full load."""
    if request.node.get_closest_marker("gpu") and not request.node.get_closest_marker("alone"):
        request.getfixturevalue("short_sustained_load")


@pytest.fixture(scope="module")
def measurer():
    device = open_gpu(0)
    yield device
    device.close()


@pytest.fixture
def hopper(measurer):
    if measurer.capability != 90:
        pytest.skip("it needs Hopper")


@pytest.fixture
def executor(measurer):
    with measurer.context.active():
        yield measurer.executor


@pytest.fixture
def supported(measurer):
    """Skips what this GPU lacks."""
    from engine.backends.registry import BACKENDS
    from engine.base.dtypes import DTYPES

    def require(dtype, backend="cublaslt"):
        if reason := BACKENDS[backend].lacks(DTYPES[dtype], measurer.capability):
            pytest.skip(reason)

    return require


@pytest.fixture
def launch(executor):
    """Runs a kernel on host arrays, into NaN. Every operand lies between NaNs: a stray read spoils the result, and
    a stray write fails here. The `scales` of quantised operands come back after the outputs."""
    import cupy as cp

    def run_all(step, kernel, arrays, scales=()):
        results = [np.full(tensor.shape, np.nan, np.float32).astype(tensor.dtype.storage) for tensor in step.outputs]
        for place, source in step.overwrites.items() if not step.in_place else ():
            results[place] = arrays[source]
        fence = np.full(MARGIN, 0xFF, np.uint8)
        hosts = [
            np.concatenate([fence, host.reshape(-1).view(np.uint8), fence]) for host in (*arrays, *results, *scales)
        ]
        buffers = [cp.asarray(host) for host in hosts]
        kernel.launch([buffer.data.ptr + MARGIN for buffer in buffers])
        outputs = []
        for host, buffer in zip((*results, *scales), buffers[len(arrays) :], strict=True):
            written = buffer.get()
            assert (written[:MARGIN] == 0xFF).all() and (written[-MARGIN:] == 0xFF).all(), "wrote outside its output"
            outputs.append(written[MARGIN:-MARGIN].view(host.dtype).reshape(host.shape))
        return outputs

    def run(step, kernel, arrays):
        (output,) = run_all(step, kernel, arrays)
        return output

    run.all = run_all
    return run
