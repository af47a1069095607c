op: linear_cross_entropy
inputs:
  x: {shape: [M, K]}
  weight: {shape: [N, K]} # as the weight of an nn.Linear
  target: {shape: [M], values: {index: N, also: [-100]}}
  reduction: {choice: [mean, sum], keyword: true}
gradients: [x, weight]
dtypes: [float32, float16, bfloat16]
axes:
  M: {max: 65536}
  K: {max: 8192}
  N: {max: 266240} # Gemma 3 has 262,208 words
where: ["M*N <= 2**32", "N*K <= 2**31"] # eager torch holds the logits several times
allow_torch: [mm, addmm] # cuBLAS makes the products
workloads:
  - {M: 8192, K: 2048, N: 128256, dtype: bfloat16}
  - {M: 32, K: 768, N: 1000, dtype: bfloat16, weight: 0.1}
baselines:
  liger: reference.py:liger
versions:
  - {file: v1.py, note: some rows of logits at a time; the backward pass makes them again}
  - {file: v2.py, note: the gradients are made in the forward pass}
  - {file: v3.py, note: one sweep for the loss and a second from the L2}
  - {file: v4.py, note: the softmax in the epilogue of the first matmul}
