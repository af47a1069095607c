op: int4_matmul
inputs:
  x: {shape: [M, K]}
  packed: {shape: [N, K // 2], dtype: uint8, layout: contiguous}
  scales: {shape: [N, K // 128], values: positive, layout: contiguous}
  zeros: {shape: [N, K // 128], layout: contiguous}
dtypes: [bfloat16, float16]
axes:
  M: {max: 64}
  K: {min: 128, max: 32768, multiple_of: 128}
  N: {max: 262144}
where: ["N * K <= 2**30"]
workloads:
  - {M: [1, 16, 64], K: 4096, N: 14336}
baselines:
  int4pack: reference.py:int4pack
  unquantised: reference.py:unquantised
versions:
  - {file: v1.py, note: unpacked in registers}
  - {file: v2.py, note: nibbles become floats without a conversion}
  - {file: v3.py, note: K is split among programs}
  - {file: v4.py, note: two weights to an instruction; x follows their order}
  - {file: v5.py, note: a few rows stay out of shared memory}
