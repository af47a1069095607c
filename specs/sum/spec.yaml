op: sum
reference: torch.sum
inputs:
  x: {shape: [M, N]}
  dim: {choice: [-1, 0, null]} # null: everything
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 1048576}
  N: {min: 0, max: 1048576}
workloads:
  - {M: 16384, N: 4096, dim: -1, dtype: bfloat16}
  - {M: 16384, N: 4096, dim: 0, dtype: bfloat16}
  - {M: 8, N: 1024, dim: -1, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: one program to a tile of results}
  - {file: v2.py, note: long sums are split between programs}
  - {file: v3.py, note: the last program to finish adds the parts}
  - {file: v4.py, note: the second launch starts early}
