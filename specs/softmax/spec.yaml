op: softmax
reference: torch.softmax
inputs:
  x: {shape: [M, N], values: logits}
  dim: -1
gradients: [x]
dtypes: [float32, float16, bfloat16]
axes:
  M: {min: 0, max: 1048576}
  N: {max: 266240} # Gemma 3 has 262,208 words
batch_axes: [M]
workloads:
  - {M: 32768, N: 1024, dtype: bfloat16}
  - {M: 16384, N: 4096, dtype: bfloat16}
  - {M: 2048, N: 32768, dtype: bfloat16}
  - {M: 512, N: 131072, dtype: bfloat16}
  - {M: 8, N: 1024, dtype: bfloat16, weight: 0.1}
  - {M: 524288, N: 128, dtype: bfloat16}
  - {M: 1024, N: 50257, dtype: bfloat16}
baselines:
  liger: reference.py:liger
versions:
  - {file: v1.py, note: three sweeps over each row}
  - {file: v2.py, note: the maximum and the sum in one sweep}
  - {file: v3.py, note: rows that fit stay on the chip}
  - {file: v4.py, note: the second sweep comes from the L2}
  - {file: v5.py, note: aligned loads at any width; a few long rows are split}
