op: relu_squared
inputs:
  x: {shape: [M, N]}
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_relu_squared"}
