op: layer_norm
inputs:
  x: {shape: [M, N]}
  weight: {shape: [N]}
  bias: {shape: [N]}
  eps: {float: [1.0e-12, 1.0]}
gradients: [x, weight, bias]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 262144}
  N: {max: 262144}
batch_axes: [M]
workloads:
  - {M: 65536, N: 768, eps: 1.0e-5, dtype: bfloat16}
  - {M: 16384, N: 4096, eps: 1.0e-5, dtype: bfloat16}
  - {M: 4096, N: 16384, eps: 1.0e-5, dtype: bfloat16}
  - {M: 8, N: 768, eps: 1.0e-5, dtype: bfloat16, weight: 0.1}
  - {M: 262144, N: 128, eps: 1.0e-5, dtype: bfloat16}
  - {M: 16384, N: 3001, eps: 1.0e-5, dtype: bfloat16}
baselines:
  liger: liger_kernel.transformers.functional.liger_layer_norm
versions:
  - {file: v1.py, note: three sweeps over each row}
  - {file: v2.py, note: the mean and the variance in one sweep}
  - {file: v3.py, note: rows that fit stay on the chip}
  - {file: v4.py, note: several programs to an SM}
