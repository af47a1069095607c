op: fused_add_rms_norm
inputs:
  x: {shape: [M, N]}
  residual: {shape: [M, N]}
  weight: {shape: [N]}
  eps: 1.0e-6
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_fused_add_rms_norm"}
