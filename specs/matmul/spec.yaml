op: matmul
reference: torch.matmul
inputs:
  a: {shape: [M, K]}
  b: {shape: [K, N]}
dtypes: [float32, float16, bfloat16]
axes:
  M: {max: 32768}
  N: {max: 262144}
  K: {max: 32768}
where: ["M*N <= 2**29", "K*N <= 2**30"]  # the judge holds several copies of each
batch_axes: [M]
workloads:
  - {M: 4096, N: 4096, K: 4096, dtype: bfloat16}
  - {M: 8192, N: 8192, K: 8192, dtype: bfloat16}
  - {M: 4096, N: 14336, K: 4096, dtype: bfloat16}
  - {M: 16, N: 8192, K: 8192, dtype: bfloat16}
versions:
  - {file: v1.py, note: one tile of the result per program}
  - {file: v2.py, note: large tiles in an order that reuses the L2}
  - {file: v3.py, note: K split between programs when tiles are few}
  - {file: v4.py, note: persistent programs fed by TMA}
  - {file: v5.py, note: a fourth stage and square waves; one launch for few rows}
