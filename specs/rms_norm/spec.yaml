op: rms_norm
inputs:
  x: {shape: [M, N]}
  weight: {shape: [N]}
  eps: {float: [1.0e-12, 1.0]}
gradients: [x, weight]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 524288}
  N: {max: 262144}
batch_axes: [M]
workloads:
  - {M: 16384, N: 4096, eps: 1.0e-6, dtype: bfloat16}
  - {M: 8, N: 4096, eps: 1.0e-6, dtype: bfloat16, weight: 0.1}
  - {M: 524288, N: 128, eps: 1.0e-6, dtype: bfloat16}
  - {M: 16384, N: 3001, eps: 1.0e-6, dtype: bfloat16}
baselines:
  liger: liger_kernel.transformers.functional.liger_rms_norm
versions:
  - {file: v1.py, note: two sweeps over each row}
  - {file: v2.py, note: a row that fits is read once}
  - {file: v3.py, note: several short rows to a program}
