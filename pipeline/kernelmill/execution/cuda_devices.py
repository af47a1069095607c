"""A program that prints, as JSON, the UUID, the name and the bytes of each GPU or MIG slice that CUDA may use."""

import json
import uuid

from cuda.bindings import driver

if __name__ == "__main__":
    (status,) = driver.cuInit(0)
    if status not in (driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NO_DEVICE):
        raise SystemExit(status.name)
    listed = []
    for at in range(0 if status else driver.cuDeviceGetCount()[1]):
        device = driver.cuDeviceGet(at)[1]
        # Before CUDA 13 the plain function gives a slice its GPU's UUID.
        identity = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(device)[1]
        name = driver.cuDeviceGetName(256, device)[1].partition(b"\0")[0].decode()
        listed.append([str(uuid.UUID(bytes=bytes(identity.bytes))), name, driver.cuDeviceTotalMem(device)[1]])
    print(json.dumps(listed))
