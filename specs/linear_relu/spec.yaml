op: linear_relu
inputs:
  x: {shape: [M, K]}
  weight: {shape: [N, K]}
  bias: {shape: [N]}
dtypes: [float32, float16, bfloat16]
axes:
  M: {max: 32768}
  N: {max: 32768}
  K: {max: 32768}
where: ["M*N <= 2**29"]  # the judge holds several copies of a result
batch_axes: [M]
workloads:
  - {M: 8192, N: 4096, K: 1024, dtype: bfloat16}
  - {M: 16, N: 4096, K: 1024, dtype: bfloat16, weight: 0.1}
baselines:
  addmm_activation: reference.py:addmm_activation
versions:
  - {file: v1.py, note: a product and then a pass over its result}
  - {file: v2.py, note: bias and ReLU in the product's registers}
  - {file: v3.py, note: persistent programs fed by TMA}
  - {file: v4.py, note: in Gluon; a tile is stored while the next is multiplied}
