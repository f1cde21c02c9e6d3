"""The monitor asks NVML for a GPU's clocks, throttle reasons and other processes while the GPU is being timed."""

import math
import time
from contextlib import suppress
from typing import NamedTuple

import pynvml

from engine.cuda.disturbances import Disturbances

_PROCESS_POLL_S = 0.5  # listing the processes takes longer than a short burst


class ClockReading(NamedTuple):
    sm_mhz: int
    memory_mhz: int


class Monitor:
    def __init__(self, pci_bus_id: str, boost_mhz: float) -> None:
        self._boost_mhz = boost_mhz
        self._handle = None
        with suppress(pynvml.NVMLError):  # every reading then fails, and says so
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        self.reset()

    def reset(self) -> None:
        self._disturbances, self._counted_at = Disturbances(self._boost_mhz), -math.inf

    def warnings(self) -> list[str]:
        return self._disturbances.warnings()

    def read(self, is_burst: bool) -> ClockReading | None:
        """Read the clocks and note any disturbance. Call this while the GPU is busy."""
        clocks = None
        try:
            sm_mhz, memory_mhz = (
                pynvml.nvmlDeviceGetClockInfo(self._handle, kind)
                for kind in (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
            )
            clocks = ClockReading(sm_mhz, memory_mhz)
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle) if sm_mhz < self._boost_mhz else 0
            self._disturbances.note_clock(sm_mhz, reasons, is_burst)
        except pynvml.NVMLError:
            self._disturbances.note_unseen("throttling")
        if time.monotonic() - self._counted_at > _PROCESS_POLL_S:
            self._count_processes()
        return clocks

    def power_limit_w(self) -> float | None:
        with suppress(pynvml.NVMLError):
            return float(pynvml.nvmlDeviceGetEnforcedPowerLimit(self._handle)) / 1000
        return None

    def energy_j(self) -> float:
        """Return the energy that the board has used since its driver was loaded, or 0 if NVML does not count it."""
        with suppress(pynvml.NVMLError):
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)) / 1000
        return 0.0

    def _count_processes(self) -> None:
        self._counted_at = time.monotonic()
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2)
        except pynvml.NVMLError:
            return self._disturbances.note_unseen("other processes")
        self._disturbances.note_processes([process.usedGpuMemory for process in processes], memory.used)
