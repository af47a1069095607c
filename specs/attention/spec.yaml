op: attention
inputs:
  q: {shape: [B, H, T, D]}
  k: {shape: [B, G, S, D]} # H / G heads of queries share one of keys and values
  v: {shape: [B, G, S, D]}
  causal: {choice: [false, true]}
gradients: [q, k, v]
dtypes: [float32, float16, bfloat16]
axes:
  B: {max: 128}
  H: {max: 256}
  G: {max: 256}
  T: {max: 131072}
  S: {max: 131072}
  D: {min: 64, max: 256, multiple_of: 16}
where: ["H % G == 0"]
batch_axes: [B]
flops: 2*B*H*D * (2*T*S - causal * ((T <= S) * T*(2*S - T - 1) + (T > S) * S*(S - 1))) # only the keys that are seen
workloads:
  - {B: 4, H: 32, G: 32, T: 4096, S: 4096, D: 128, causal: false, dtype: bfloat16}
  - {B: 4, H: 32, G: 32, T: 4096, S: 4096, D: 128, causal: true, dtype: bfloat16}
  - {B: 1, H: 12, G: 12, T: 256, S: 256, D: 64, causal: true, dtype: float16, weight: 0.1}
  - {B: 4, H: 32, G: 8, T: 2048, S: 2048, D: 64, causal: true, dtype: bfloat16}
baselines:
  cudnn: reference.py:cudnn
  flash: reference.py:flash
versions:
  - {file: v1.py, note: a running softmax over tiles of keys}
  - {file: v2.py, note: masks only on the edge and the longest tiles first}
  - {file: v3.py, note: fed by TMA}
  - {file: v4.py, note: warpgroups in Gluon that overlap the softmax with the products}
