op: decode_attention
inputs:
  q: {shape: [B, H, D]}
  k_cache: {shape: [P, Z, G, D], layout: contiguous} # P pages of Z tokens
  v_cache: {shape: [P, Z, G, D], layout: contiguous}
  pages: {shape: [B, L], dtype: int32, values: {index: P, unique: true}}
  lengths: {shape: [B], dtype: int32, values: {range: [1, L * Z]}}
dtypes: [bfloat16, float16]
axes:
  B: {max: 1024}
  H: {max: 128}
  G: {max: 128}
  D: {choice: [64, 80, 96, 128, 256]}
  P: {max: 262144}
  Z: {choice: [1, 16, 32, 256]}
  L: {max: 8192}
where: ["H % G == 0", "L * Z <= 131072"]
batch_axes: [B]
workloads:
  - {B: 32, H: 32, G: 8, D: 128, P: 8192, Z: 16, L: 256, values: {lengths: highest}}
  - {B: 1, H: 32, G: 8, D: 128, P: 512, Z: 16, L: 512, values: {lengths: highest}}
  - {B: 32, H: 32, G: 8, D: 128, P: 8192, Z: 16, L: 256} # ragged
  - {B: 1, H: 32, G: 8, D: 64, P: 64, Z: 16, L: 64, values: {lengths: highest}, weight: 0.1}
baselines:
  dense: reference.py:dense
versions:
  - {file: v1.py, note: one program to a head}
  - {file: v2.py, note: the heads of a group share their keys}
  - {file: v3.py, note: sequences are split when the batch is small}
