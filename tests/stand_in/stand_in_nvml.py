"""Has NVML list the GPUs in the variable STAND_IN_GPUS."""

import json
import os
from types import SimpleNamespace


def install(pynvml, assign=setattr):
    def gpus():
        return json.loads(os.environ["STAND_IN_GPUS"])

    def mig_mode(gpu):
        if "mig" not in gpu:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [gpu["mig"]] * 2

    def start():
        if error := gpus()[0].get("error"):
            raise pynvml.NVMLError(getattr(pynvml, error))

    answers = {
        "Init": start,
        "SystemGetDriverVersion": lambda: gpus()[0].get("driver", "580.1"),
        "SystemGetCudaDriverVersion": lambda: gpus()[0].get("cuda", 13000),
        "DeviceGetCount": lambda: len(gpus()),
        "DeviceGetHandleByIndex": lambda at: gpus()[at],
        "DeviceGetName": lambda gpu: gpu.get("name", "NVIDIA Stand-in"),
        "DeviceGetUUID": lambda gpu: gpu["uuid"],
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=gpu.get("memory_mib", 80000) * 2**20),
        "DeviceGetComputeMode": lambda gpu: gpu.get("mode", pynvml.NVML_COMPUTEMODE_DEFAULT),
        "DeviceGetMigMode": mig_mode,
    }
    for name, answer in answers.items():
        assign(pynvml, f"nvml{name}", answer)
