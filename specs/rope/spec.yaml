op: rope
inputs:
  q: {shape: [B, S, H, D]}
  k: {shape: [B, S, G, D]}
  cos: {shape: [S, D/2]}
  sin: {shape: [S, D/2]}
gradients: [q, k]
dtypes: [float32, float16, bfloat16]
axes:
  S: {max: 131072}
  H: {max: 128}
  G: {max: 128}
  D: {min: 2, max: 512, multiple_of: 2}
batch_axes: [B, S]
workloads:
  - {B: 4, S: 4096, H: 32, G: 8, D: 128, dtype: bfloat16}
  - {B: 8, S: 1, H: 32, G: 8, D: 128, dtype: bfloat16, weight: 0.1}
baselines:
  liger: reference.py:liger
versions:
  - {file: v1.py, note: one pair to a lane}
  - {file: v2.py, note: a tile of heads to a program}
  - {file: v3.py, note: q and k in one launch}
