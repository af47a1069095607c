op: attention
inputs:
  q: {shape: [B, H, S, D]}
  k: {shape: [B, G, S, D]} # H / G heads of queries share one of keys and values
  v: {shape: [B, G, S, D]}
  causal: {choice: [false, true]}
gradients: [q, k, v]
dtypes: [float32, float16, bfloat16]
axes:
  B: {max: 128}
  H: {max: 256}
  G: {max: 256}
  S: {max: 131072}
  D: {choice: [64, 128]}
where: ["H % G == 0"]
batch_axes: [B]
flops: 2 * B * H * S * D * (2 * S - causal * (S - 1))
workloads:
  - {B: 4, H: 32, G: 32, S: 4096, D: 128, causal: false, dtype: bfloat16}
  - {B: 4, H: 32, G: 32, S: 4096, D: 128, causal: true, dtype: bfloat16}
  - {B: 1, H: 12, G: 12, S: 256, D: 64, causal: true, dtype: float16, weight: 0.1}
  - {B: 4, H: 32, G: 8, S: 2048, D: 64, causal: true, dtype: bfloat16}
baselines:
  cudnn: reference.py:cudnn
  flash: reference.py:flash
versions:
  - {file: v1.py, note: a running softmax over tiles of keys}
  - {file: v2.py, note: masks only on the edge and the longest tiles first}
  - {file: v3.py, note: fed by TMA}
  - {file: v4.py, note: warpgroups in Gluon that overlap the softmax with the products}
