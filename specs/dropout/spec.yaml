op: dropout
inputs:
  x: {shape: ["...", N]}
  p: {choice: [0.1, 0.5, 0.9, 0.0, 1.0]}
  seed: {int: [0, 9223372036854775807]}
gradients: [x]
dtypes: [float32, float16, bfloat16]
axes:
  N: {min: 0, max: 2147549184} # past 2^31
workloads:
  - {N: 67108864, seed: 1234, dtype: bfloat16}
  - {N: 4096, seed: 1234, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: one call of Philox for each element}
  - {file: v2.py, note: all four numbers of each call}
  - {file: v3.py, note: seven rounds instead of ten}
