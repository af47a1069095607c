op: linear_add
inputs:
  x: {shape: [M, K]}
  weight: {shape: [N, K]}
  residual: {shape: [M, N]}
dtypes: [bfloat16, float16]
axes:
  M: {max: 8} # each row reads the weights again, from the cache
  K: {max: 65536}
  N: {max: 262144}
where: ["N * K <= 2**30"]
workloads:
  - {M: 1, K: 8192, N: 2048}
  - {M: 1, K: 2048, N: 2048}
  - {M: 1, K: 14336, N: 4096}
versions:
  - {file: v1.py, note: a few outputs to a program}
  - {file: v2.py, note: each lane keeps its own sum}
  - {file: v3.py, note: fetches its weights while the last kernel drains}
