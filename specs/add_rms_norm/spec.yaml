op: add_rms_norm
inputs:
  x: {shape: [M, N]}
  residual: {shape: [M, N]}
  weight: {shape: [N]}
  eps: {float: [1.0e-12, 1.0]}
gradients: [x, residual, weight]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 524288}
  N: {max: 16384}
batch_axes: [M]
workloads:
  - {M: 16384, N: 4096, eps: 1.0e-6, dtype: bfloat16}
  - {M: 8, N: 4096, eps: 1.0e-6, dtype: bfloat16, weight: 0.1}
  - {M: 65536, N: 384, eps: 1.0e-6, dtype: bfloat16}
versions:
  - {file: v1.py, note: one program to a row}
  - {file: v2.py, note: several short rows to a program}
  - {file: v3.py, note: starts while the last kernel drains}
