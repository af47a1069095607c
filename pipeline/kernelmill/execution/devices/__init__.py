"""All that differs between a GPU and Triton's interpreter, behind one interface."""

from kernelmill.execution.devices.base import Device
from kernelmill.execution.devices.cuda import CudaDevice
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import DeviceKind


def open_device(kind: DeviceKind) -> Device:
    return CudaDevice() if kind == "cuda" else InterpreterDevice()
