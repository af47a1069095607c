from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import Ceilings, EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.loader import load_spec
from kernelmill.spec.model import Spec
from kernelmill.verify.harness import Harness
from support import CHECKOUT

SPECS = CHECKOUT / "specs"


def harness_of(op, device=None, **changes):
    """One of the library's ops, with those keys of its spec changed."""
    spec = Spec.model_validate(load_spec(SPECS / op).model_dump(by_alias=True) | changes)
    reference = SPECS / op / "reference.py"
    platform, ceilings = (device or InterpreterDevice()).platform(), Ceilings(bytes_per_s=1e9, flops_per_s={})
    environment = EnvironmentRecord(timeout_s=60, platform=platform, ceilings=ceilings)
    return Harness(
        environment, SpecRecord(spec=spec, reference_source=reference.read_text() if reference.exists() else None)
    )
