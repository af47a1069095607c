"""Made-up records of a GPU, with the ceilings that its reports need."""

from export import made_up
from kernelmill.records.environment import Ceilings, EnvironmentRecord


def make_up(plan, name, times=()):
    made_up.make_up(plan, name, times)
    ceilings = Ceilings(bytes_per_s=1e12, flops_per_s={"float32": 1e13, "tf32": 8e13, "bfloat16": 2e14})
    EnvironmentRecord(timeout_s=1, platform=made_up.PLATFORM, ceilings=ceilings).write(plan.environment)
