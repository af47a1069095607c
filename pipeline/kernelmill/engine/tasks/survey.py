"""Times an exported op's contenders all over its domain."""

from collections.abc import Sequence

from kernelmill.benchmark.survey import survey
from kernelmill.records.survey import SurveyRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness


def survey_domain(
    harness: Harness, kernel: Kernel, forward: Sequence[int], backward: Sequence[int], count: int
) -> SurveyRecord:
    passes = (harness, forward), (harness.with_backward(), backward)
    return SurveyRecord(points=[point for each, own in passes if own for point in survey(each, kernel, own, count)])
