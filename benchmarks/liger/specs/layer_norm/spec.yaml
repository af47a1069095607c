op: layer_norm
inputs:
  x: {shape: [M, N]}
  weight: {shape: [N]}
  bias: {shape: [N]}
  eps: 1.0e-5
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_layer_norm"}
