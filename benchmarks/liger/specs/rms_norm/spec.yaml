op: rms_norm
inputs:
  x: {shape: [M, N]}
  weight: {shape: [N], optional: true}
  eps: {float: [1.0e-6, 1.0e-3]}
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_rms_norm"}
