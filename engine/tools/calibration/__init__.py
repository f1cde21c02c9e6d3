"""`gemmscope calibrate` times random steps on a GPU, and fits a profile to their times."""

from typing import TYPE_CHECKING

from engine.base.errors import MachineError, first_line

if TYPE_CHECKING:
    from engine.base.progress import Progress
    from engine.gpu.measurer import Measurer
    from engine.result.measurements import Measurements


def calibrate_gpu(gpu: "Measurer", seconds: float, seed: int, progress: "Progress") -> "Measurements":
    """Measure for so many seconds, and then PyTorch's kernels for as long again."""
    from engine.tools.calibration.calibrator import Calibrator  # it imports CUDA

    with gpu.context.active():
        run = Calibrator(gpu.context, gpu.executor, gpu.ceilings, seed).run(seconds, progress)
        if run.second_stream is None:  # it ended early
            return run
        gpu.context.release_cached_memory()
        try:
            from engine.tools.calibration.torch_calibrator import with_torch_calls

            return with_torch_calls(run, seconds, seed, progress)
        except (KeyboardInterrupt, MachineError) as error:
            note = f"PyTorch's kernels were not measured, and are borrowed from h100: {first_line(error)[:300]}."
            return run.model_copy(update={"notes": [*run.notes, note]})
