# Accumulation is that of torch._scaled_mm with use_fast_accum=False. Hopper's float8 tensor cores cut every sum off
# after 13 bits, so a kernel moves theirs into float32 every 128 terms. One that leaves it there for all of K is wrong.
op: fp8_rowwise_matmul
inputs:
  a: {shape: [M, K]}
  b: {shape: [N, K]}  # as the weight of an nn.Linear
  scale_a: {shape: [M], dtype: float32, values: positive}
  scale_b: {shape: [N], dtype: float32, values: positive}
dtypes: [float8_e4m3fn]
axes:
  M: {max: 32768}
  N: {min: 16, max: 32768, multiple_of: 16}  # torch takes no other N or K
  K: {min: 16, max: 32768, multiple_of: 16}
where: ["M*N <= 2**29"]  # the judge holds several copies of a result
batch_axes: [M]
flops: 2*M*N*K
workloads:
  - {M: 4096, N: 4096, K: 4096}
  - {M: 16, N: 4096, K: 4096, weight: 0.1}
versions:
  - {file: v1.py, note: operands widened to float16}
  - {file: v2.py, note: float8 tensor cores with sums moved to float32}
  - {file: v3.py, note: persistent programs fed by TMA; a large tile in two halves}
  - {file: v4.py, note: in Gluon; two warpgroups take turns at the tensor cores}
