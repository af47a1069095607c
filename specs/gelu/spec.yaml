op: gelu
reference: torch.nn.functional.gelu
inputs:
  x: {shape: ["...", N]}
  approximate: {choice: [none, tanh], keyword: true}
gradients: [x]
dtypes: [float32, float16, bfloat16]
axes:
  N: {min: 0, max: 2147549184} # past 2^31
batch_axes: [N]
workloads:
  - {N: 67108864, dtype: bfloat16}
  - {N: 67108864, approximate: tanh, dtype: bfloat16}
  - {N: 4096, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: the formulas as they are written}
  - {file: v2.py, note: the tanh form as one exponential}
  - {file: v3.py, note: the exact form as one exponential}
