"""Quick times of an op's exported kernels and of torch, at points all over its domain."""

from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.spec.case import Case


class Glance(Model):
    wall_us: float  # for each of many calls in a row, so the host's time counts
    gpu_us: float  # of one call with a cold cache


class Point(Model):
    case: Case
    strides: dict[str, list[int]]  # by input
    times: dict[int, Glance]  # by the contender's place in CONFIGS; one that cannot run here has none
    is_workload: bool = False


class SurveyRecord(Record):
    points: list[Point]
