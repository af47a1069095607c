op: grouped_matmul
inputs:
  x: {shape: [G*M, K]} # M is the mean number of rows in a group
  weights: {shape: [G, K, N]}
  ends: {shape: [G], dtype: int32} # where each group's rows end: never falling, and G*M for the last
dtypes: [float32, float16, bfloat16]
axes:
  G: {max: 256}
flops: 2*G*M*N*K
workloads:
  - {G: 8, M: 256, N: 1600, K: 1600, dtype: bfloat16}
  - {G: 8, M: 4, N: 256, K: 256, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: a group's strip of columns to a program}
  - {file: v2.py, note: a tile to a program whatever the groups' sizes}
  - {file: v3.py, note: tiles fed by TMA}
