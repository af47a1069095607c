op: cross_entropy
reference: torch.nn.functional.cross_entropy
inputs:
  logits: {shape: [M, N], values: logits}
  target: {shape: [M], values: {index: N, also: [-100]}}
  reduction: {choice: [mean, sum, none], keyword: true}
allow_torch: [ne, lt, ge, mul, max, min, sum]  # Liger counts and checks the targets, and sums the rows' losses
dtypes: [float32, bfloat16]
workloads:
  - {M: 2048, N: 4096, dtype: bfloat16}
versions:
  - {name: liger, entry: "liger_kernel.transformers.functional:liger_cross_entropy"}
