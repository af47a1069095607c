op: swiglu
inputs:
  gate: {shape: [M, N]}
  up: {shape: [M, N]}
gradients: [gate, up]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 262144}
  N: {max: 1048576}
batch_axes: [M]
workloads:
  - {M: 4096, N: 14336, dtype: bfloat16}
  - {M: 1, N: 14336, dtype: bfloat16, weight: 0.1}
  - {M: 262144, N: 128, dtype: bfloat16}
  - {M: 4096, N: 10921, dtype: bfloat16}
baselines:
  liger: liger_kernel.transformers.functional.liger_swiglu
versions:
  - {file: v1.py, note: both ops in one pass}
  - {file: v2.py, note: the halves of one projection are read where they lie}
  - {file: v3.py, note: rows that lie end to end are one row}
