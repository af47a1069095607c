op: cross_entropy
inputs:
  logits: {shape: [M, N], values: logits}
  target: {shape: [M], values: {index: N}}
  ignore_index: {choice: [-100, -1, 0], keyword: true}
  reduction: {choice: [mean, sum, none], keyword: true}
gradients: [logits]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 262144}
  N: {max: 266240} # Gemma 3 has 262,208 words
workloads:
  - {M: 8192, N: 50257, dtype: bfloat16}
  - {M: 4096, N: 128256, dtype: bfloat16}
  - {M: 32, N: 1000, dtype: bfloat16, weight: 0.1}
  - {M: 262144, N: 128, dtype: bfloat16}
baselines:
  liger: liger_kernel.transformers.functional.liger_cross_entropy
versions:
  - {file: v1.py, note: two sweeps over each row}
  - {file: v2.py, note: one sweep with a maximum for each thread}
  - {file: v3.py, note: aligned loads at any width}
  - {file: v4.py, note: several short rows to a program}
