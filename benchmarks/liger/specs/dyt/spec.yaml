op: dyt
inputs:
  x: {shape: [M, N]}
  alpha: {shape: [1]}
  gamma: {shape: [N]}
  beta: {shape: [N], optional: true}
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_dyt"}
