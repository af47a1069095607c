op: kv_append
inputs:
  q: {shape: [T, H, D], layout: rows} # the three are often views of one projection
  k: {shape: [T, G, D], layout: rows}
  v: {shape: [T, G, D], layout: rows}
  cos: {shape: [S, D // 2], layout: contiguous}
  sin: {shape: [S, D // 2], layout: contiguous}
  positions: {shape: [T], values: {index: S}}
  k_cache: {shape: [P, Z, G, D], layout: contiguous} # P pages of Z tokens
  v_cache: {shape: [P, Z, G, D], layout: contiguous}
  slots: {shape: [T], values: {index: P * Z, unique: true}}
mutates: [k_cache, v_cache]
dtypes: [bfloat16, float16]
axes:
  T: {min: 0, max: 65536}
  H: {max: 128}
  G: {max: 128}
  D: {min: 2, max: 256, multiple_of: 2}
  S: {max: 131072}
  P: {max: 262144}
  Z: {max: 256}
workloads:
  - {T: 8192, H: 32, G: 8, D: 128, S: 8192, P: 1024, Z: 16}
  - {T: 32, H: 32, G: 8, D: 128, S: 8192, P: 1024, Z: 16}
  - {T: 1, H: 32, G: 8, D: 64, S: 2048, P: 128, Z: 16, weight: 0.1}
versions:
  - {file: v1.py, note: one program to a head}
  - {file: v2.py, note: a tile of heads shares a token's angles}
  - {file: v3.py, note: starts while the last kernel drains}
