op: linear_swiglu
inputs:
  x: {shape: [M, K]}
  gate: {shape: [N, K]} # as the weights of two nn.Linear
  up: {shape: [N, K]}
gradients: [x, gate, up]
dtypes: [bfloat16, float16]
axes:
  M: {max: 65536}
  K: {max: 16384}
  N: {max: 65536}
where: ["M*N <= 2**28", "N*K <= 2**28"] # the judge holds several copies of each
allow_torch: [mm, addmm] # cuBLAS makes the products of the backward pass
workloads:
  - {M: 8192, K: 2048, N: 8192}
  - {M: 512, K: 896, N: 4864, weight: 0.1}
versions:
  - {file: v1.py, note: two products by cuBLAS and one pass over them}
  - {file: v2.py, note: SwiGLU in the registers of both products}
  - {file: v3.py, note: persistent programs fed by TMA}
  - {file: v4.py, note: in Gluon; one wide product makes both}
