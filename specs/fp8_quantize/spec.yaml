op: fp8_quantize
inputs:
  x: {shape: [M, N]}
dtypes: [bfloat16, float16, float32]
axes:
  M: {min: 0, max: 524288}
  N: {max: 131072}
batch_axes: [M]
workloads:
  - {M: 16384, N: 4096}
  - {M: 8, N: 4096, weight: 0.1}
  - {M: 262144, N: 128}
versions:
  - {file: v1.py, note: two sweeps over each row}
  - {file: v2.py, note: a row that fits is read once}
  - {file: v3.py, note: one division to a row and several short rows to a program}
