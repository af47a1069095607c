op: norm_linear
inputs:
  x: {shape: [M, K]}
  norm: {shape: [K]}
  weight: {shape: [N, K]}
  eps: {float: [1.0e-12, 1.0]}
dtypes: [bfloat16, float16]
axes:
  M: {max: 8} # each row reads the weights again, from the cache
  K: {max: 65536}
  N: {max: 262144}
where: ["N * K <= 2**30"]
workloads:
  - {M: 1, K: 2048, N: 3072, eps: 1.0e-5}
  - {M: 1, K: 4096, N: 6144, eps: 1.0e-5}
  - {M: 1, K: 2048, N: 128256, eps: 1.0e-5}
versions:
  - {file: v1.py, note: each program works out the norm first}
  - {file: v2.py, note: the scale waits for the end}
  - {file: v3.py, note: fetches its weights while the last kernel drains}
