"""The other ways in which a model may call a reference."""

from kernelmill.records.op import SpecRecord
from kernelmill.spec.model import Spec
from kernelmill.verify.call_forms import foldings
from kernelmill.verify.oracle.reference import Reference


def test_an_op_whose_rows_are_picked_by_a_single_index_is_not_folded():
    inputs = {"x": {"shape": ["M", "N"]}, "row": {"shape": [], "values": {"index": "M"}}}
    spec = Spec(op="pick", inputs=inputs, dtypes=["float32"], workloads=[{"M": 8, "N": 4}])
    reference = Reference(SpecRecord(spec=spec, reference_source="def reference(x, row): return 2 * x[row]"), "cpu")
    assert not list(foldings(reference, spec.workload_cases[0], ()))
