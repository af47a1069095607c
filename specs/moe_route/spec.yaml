op: moe_route
inputs:
  logits: {shape: [M, E], values: logits}
  k: {choice: [8, 1, 2, 4, 6]}
dtypes: [bfloat16, float16, float32]
axes:
  M: {min: 0, max: 262144}
  E: {max: 1024}
where: ["k <= E"]
batch_axes: [M]
workloads:
  - {M: 16384, E: 128, k: 8}
  - {M: 8, E: 128, k: 8, weight: 0.1}
  - {M: 16384, E: 8, k: 2}
versions:
  - {file: v1.py, note: one program to a token}
  - {file: v2.py, note: a tile of tokens to a program}
  - {file: v3.py, note: a logit and its expert in one integer}
