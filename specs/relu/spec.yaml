op: relu
reference: torch.relu
inputs:
  x: {shape: ["...", N]}
gradients: [x]
dtypes: [float32, float16, bfloat16]
axes:
  N: {min: 0, max: 2147549184} # past 2^31
batch_axes: [N]
workloads:
  - {N: 67108864, dtype: bfloat16}
  - {N: 4096, dtype: bfloat16, weight: 0.1}
versions:
  - {file: v1.py, note: the tensor as one vector}
  - {file: v2.py, note: in the order of memory}
  - {file: v3.py, note: two full loads to a thread in every dtype}
  - {file: cuda_cpp.py, note: v3's method in CUDA C++}
