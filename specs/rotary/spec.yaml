op: rotary
inputs:
  q: {shape: [B, S, H, D]}
  k: {shape: [B, S, G, D]}
  cos: {shape: [P, S, D]}
  sin: {shape: [P, S, D]}
gradients: [q, k]
dtypes: [float32, float16, bfloat16]
axes:
  B: {max: 4096}
  P: {max: 4096}
  S: {max: 131072}
  H: {max: 128}
  G: {max: 128}
  D: {min: 2, max: 512, multiple_of: 2}
where: ["P == 1 or P == B"] # the sequences share their positions, or each has its own
batch_axes: [S]
workloads:
  - {B: 4, P: 1, S: 2048, H: 32, G: 8, D: 64, dtype: bfloat16}
  - {B: 4, P: 4, S: 4096, H: 32, G: 8, D: 128, dtype: bfloat16}
  - {B: 8, P: 8, S: 1, H: 32, G: 8, D: 128, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: a tile of heads to a program}
  - {file: v2.py, note: views are read where they lie}
  - {file: v3.py, note: q and k in one launch}
