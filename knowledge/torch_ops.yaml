# The catalogue of torch ops. `signature` has the arguments that `solve` gets, and `pattern` names the nearest template.
# An op of the library has its spec in specs/. Any other op has its spec here, with the `code` that fills in its template.

vector_add:
  aliases: [add]
  signature: torch.add(x, y)
  formula: x + y
  traffic: two reads and one write of N elements
  pattern: elementwise
  pitfalls: &vectors
    - A vector may be a strided view, or have a stride of 0.
    - N may be 0, or more than 2^31.
  tips: &at_the_floor
    - A plain kernel with blocks of 1024 already reaches the best possible time, as torch does. Only fusing it into another op is faster.

vector_mul:
  aliases: [mul]
  signature: torch.mul(x, y)
  formula: x * y
  traffic: two reads and one write of N elements
  pattern: elementwise
  pitfalls: *vectors
  tips: *at_the_floor

relu:
  signature: torch.relu(x)
  formula: max(x, 0)
  traffic: one read and one write
  pattern: elementwise
  pitfalls:
    - tl.maximum drops NaN, whereas tl.where(x < 0, 0, x) keeps it as torch does.
    - x may have any rank, and more than 2^31 elements.
  tips: *at_the_floor

gelu:
  signature: torch.nn.functional.gelu(x, approximate="none" | "tanh")
  formula: x/2 (1 + erf(x / sqrt 2)), or x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3)))
  traffic: one read and one write
  pattern: elementwise
  pitfalls:
    - The two forms differ by far more than the tolerance.
    - Computing tanh from exp(2u) gives NaN for large x. Use 1 + tanh(u) = 2 sigmoid(2u).
  tips:
    - With tl.erf it is compute-bound. A polynomial and one exp2 make it memory-bound.

dropout:
  signature: dropout(x, p, seed)
  formula: x / (1 - p) with probability 1 - p, else 0
  traffic: one read and one write
  pattern: elementwise
  pitfalls:
    - p may be 0 or 1, and the seed needs 64 bits.
    - Offset the random numbers by the element's index in the whole tensor, or every block gets the same mask.
  tips:
    - tl.rand throws three of Philox's four numbers away. Use tl.randint4x, and compare with an integer.

swiglu:
  signature: swiglu(gate, up)
  formula: gate * sigmoid(gate) * up
  traffic: two reads and one write
  pattern: elementwise
  pitfalls:
    - In a model, gate and up are often halves of one tensor, so their rows are strided.
  tips:
    - One pass halves eager torch's time. Treat contiguous inputs as one long row.

linear_swiglu:
  signature: linear_swiglu(x, gate, up)
  formula: silu(x @ gate.T) * (x @ up.T)
  traffic: that of two matmuls, and one write; two more writes if the backward pass needs the projections
  pattern: fused
  pitfalls:
    - Two accumulators take twice the registers, so each gets half the columns of a plain matmul's tile.
  tips:
    - The tensor cores wait during the epilogue. Keep it short, or run it during the next tile.

rope:
  aliases: [rotary_embedding]
  signature: rope(q, k, cos, sin)
  formula: with a, b the halves of a head, (a cos - b sin, b cos + a sin) at that token's position
  traffic: one read and one write of q and of k
  pattern: elementwise
  pitfalls:
    - Channel i pairs with i + D/2, not with its neighbour, and D/2 need not be a power of two.
    - q and k have different numbers of heads, and both results are returned.
  tips:
    - Give a program a tile of heads, and do q and k in one launch.

rotary:
  aliases: [apply_rotary_pos_emb]
  signature: rotary(q, k, cos, sin)
  formula: with a, b the halves of a head x, x cos + (-b, a) sin, from tables that are as wide as a head
  traffic: one read and one write of q and of k
  pattern: elementwise
  pitfalls:
    - Channels i and i + D/2 have their own entries of cos and sin, so the backward pass is more than a rotation by -sin.
    - The tables are either shared by the whole batch, or given for each sequence.
  tips:
    - In a model q and k are views of projections. Read them through their strides.

softmax:
  signature: torch.softmax(x, dim=-1)
  formula: exp(x - max x) / sum exp(x - max x)
  traffic: one read and one write
  pattern: fused
  pitfalls:
    - Masked lanes have to load -inf.
    - A row may begin with a whole block of -inf, so start a running maximum at the lowest finite float.
    - A row of 262,144 does not fit in one block.
  tips:
    - Hold rows of up to 16,384 in registers. For longer ones, find the maximum and the sum in one pass.

layer_norm:
  aliases: [layernorm]
  signature: layer_norm(x, weight, bias, eps)
  formula: (x - mean) / sqrt(variance + eps) * weight + bias, where the variance divides by N
  traffic: one read and one write
  pattern: fused
  pitfalls:
    - Computing the variance as mean(x^2) - mean(x)^2 loses precision when the mean is far from 0.
    - Masked lanes are no longer 0 after centring.
  tips:
    - Put several short rows in a program, with few warps.

rms_norm:
  aliases: [rmsnorm]
  signature: rms_norm(x, weight, eps)
  formula: x / sqrt(mean(x^2) + eps) * weight
  traffic: one read and one write
  pattern: fused
  pitfalls:
    - Squares overflow float16, so cast first.
    - eps goes inside the square root, and varies between cases.
  tips:
    - Hold a row of up to 16,384 in registers, and load the weight before the sum.

linear_cross_entropy:
  signature: linear_cross_entropy(x, weight, target, reduction="mean" | "sum")
  formula: cross_entropy((x @ weight.T).float(), target)
  traffic: compute-bound, with one matmul forward and two backward
  pattern: matmul
  aliases: [fused_linear_cross_entropy]
  pitfalls:
    - The weight's gradient is a sum over the chunks of rows. Keep it in float32, as `torch.addmm(..., out_dtype=torch.float32)` does.
    - A second backward pass needs what the forward pass has saved, so scale the gradients into new tensors.
  tips:
    - Compute the gradients in the forward pass, which saves a matmul. Process thousands of rows at a time.

cross_entropy:
  signature: cross_entropy(logits, target, ignore_index=-100, reduction="mean" | "sum" | "none")
  formula: log sum exp(logits) - logits[target]
  traffic: one read of the logits
  pattern: reduction
  pitfalls:
    - An ignored row's target is not a valid index, and the mean leaves that row out of its count.
    - Summing the rows' losses with torch counts as torch arithmetic, which is not allowed. Use a second kernel.
  tips:
    - Keep a running maximum for each thread, so that one pass is enough. Align the loads at odd widths.

sum:
  signature: torch.sum(x, dim=-1 | 0 | None)
  formula: the sum along one axis, or of everything
  traffic: one read
  pattern: reduction
  pitfalls:
    - Sum in float32, also between programs, and round once.
    - An empty axis sums to 0, and with dim=None the result has the shape [].
  tips: &splitting
    - If there are few outputs, split each sum between programs and add the float32 partial sums afterwards.

mean:
  signature: torch.mean(x, dim=-1 | 0 | None)
  formula: the sum divided by the count
  traffic: one read
  pattern: reduction
  pitfalls:
    - The mean of an empty axis is NaN, and the count may exceed 2^31.
  tips: *splitting

variational_free_energy:
  signature: variational_free_energy(observations, posterior, prior, likelihood)
  formula: the sum over d of q log((q + eps) / (p + eps)) - o q l, with eps = 1e-8
  traffic: one read of each of four inputs
  pattern: reduction
  pitfalls:
    - 1e-8 is 0 in float16, so cast before adding it.
  tips:
    - One fused pass reaches the best possible time. Take one logarithm of the quotient, not two.

expected_free_energy:
  signature: expected_free_energy(observations, beliefs, policies)
  formula: for each policy pi, the sum over s of q log((q + eps) / (pi + eps)) - q o pi
  traffic: one read of the inputs, and one write of [B, P]
  pattern: matmul
  pitfalls:
    - The logarithms nearly cancel, so TF32 is not precise enough.
  tips:
    - It is a sum over q alone and two matmuls. input_precision="tf32x3" puts those on the tensor cores.

belief_propagation:
  signature: belief_propagation(messages, potentials, adjacency)
  formula: psi[i] times the product of m[k, i] over i's neighbours k other than j, divided by its sum plus eps
  traffic: one write of the messages, and a read along each edge
  pattern: fused
  pitfalls:
    - A message may hold a zero, which cannot be divided out of the whole product.
    - The product at a node with many neighbours underflows float32.
  tips:
    - Read only along edges, and write zeros for a block with no edge.

matmul:
  signature: torch.matmul(a, b)
  formula: the sum over k of a[m, k] b[k, n]
  traffic: one read of a and of b, one write, and 2 M N K operations
  pattern: matmul
  pitfalls: &products
    - tl.dot rounds float32 to TF32 unless it is given input_precision="ieee".
    - The last step along K needs a mask, with 0 in the masked lanes.
  tips: &tiles
    - Use tiles of 128 x 128 or more, in groups that share operands in the L2. Split K when M is small.

linear_relu:
  signature: torch.relu(torch.nn.functional.linear(x, weight, bias))
  formula: max(bias[n] + the sum over k of x[m, k] weight[n, k], 0)
  traffic: as matmul, and one read of the bias
  pattern: matmul
  pitfalls: *products
  tips:
    - Add the bias and clamp in float32, before the one rounding and the store. That saves torch's second pass over the result.

fp8_rowwise_matmul:
  signature: torch._scaled_mm(a, b.t(), scale_a[:, None], scale_b[None, :], out_dtype=torch.bfloat16)
  formula: scale_a[m] scale_b[n] times the sum over k of a[m, k] b[n, k]
  traffic: one read of a and of b, at a byte each, one write, and 2 M N K operations
  pattern: matmul
  pitfalls:
    - Hopper keeps 13 bits of a float8 matmul's running sum. Move it to float32 every 128 terms, with max_num_imprecise_acc.
    - The last step along K needs a mask, with 0 in the masked lanes.
  tips:
    - Keep K innermost in both operands, as the tensor cores require for float8, and scale once, after the loop.

grouped_matmul:
  aliases: [grouped_mm]
  signature: torch._grouped_mm(x, weights, ends)
  formula: each group of rows of x, up to its entry in ends, times that group's matrix
  traffic: one read of x and of the weights, one write, and 2 G M N K operations
  pattern: matmul
  pitfalls:
    - A group may be empty, and its rows need not fill a tile. A tile must not store the next group's rows.
    - Reading the ends on the host waits for the GPU, and breaks CUDA graphs.
  tips:
    - Launch enough programs for the largest possible number of tiles, and let each program find its group from the ends.

conv2d:
  signature: torch.nn.functional.conv2d(x, weight, stride=stride, padding=padding)
  formula: the sum over channels and the filter's taps of x times weight
  traffic: one read of x and of the filters, one write, and two operations for each term
  pattern: matmul
  pitfalls:
    - Inputs are channels last. Taps that fall into the padding load 0.
    - tl.dot rounds float32 to TF32 unless it is given input_precision="ieee".
  tips:
    - Treat it as a matmul whose rows are output pixels and whose sum runs over taps and channels, with no copy of the patches.

attention:
  aliases: [sdpa]
  signature: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
  formula: softmax(q k^T / sqrt(D)) v, for each head
  traffic: one read of q, k and v, one write, and 4 T S D operations per head; half as many if causal
  pattern: matmul
  pitfalls:
    - Keys past the end need a score of -inf, not 0.
    - Keep the running maximum, the sum of the weights and the result in float32.
  tips:
    - Never store the scores. Loop over the keys in tiles, and rescale the result when the maximum grows.
    - If it is causal, start the longest tiles first, and mask only the tiles on the diagonal.

add_rms_norm:
  aliases: [fused_add_rms_norm]
  signature: add_rms_norm(x, residual, weight, eps)
  formula: the RMS norm of x + residual, and that sum
  traffic: two reads and two writes
  pattern: fused
  pitfalls:
    - The sum is a result too, so the backward pass gets two upstream gradients.
  tips:
    - Save the sum for the backward pass. x and the residual have the same gradient.

fp8_quantize:
  signature: fp8_quantize(x)
  formula: x / scale in float8_e4m3fn, and scale = max |x| / 448, for each row
  traffic: one read, and one write of one byte per value
  pattern: fused
  pitfalls:
    - Clamp the scale from below, or a row of zeros divides by 0.
    - tl.max skips NaN, but a NaN in the row must reach the scale.
  tips:
    - Divide once for each row, and multiply. The cast to float8 saturates, so it needs no clamp.

moe_route:
  signature: moe_route(logits, k)
  formula: the k largest of softmax(logits), divided by their sum, and their indices
  traffic: one read of the logits, and k weights and indices for each token
  pattern: fused
  pitfalls:
    - The k experts must be distinct, even if logits tie or a row has fewer than k finite logits.
  tips:
    - Select the top k logits first, and take the softmax of those k alone.

kv_append:
  signature: kv_append(q, k, v, cos, sin, positions, k_cache, v_cache, slots)
  formula: rope on q and k; k and v go into their slots of the caches
  traffic: one read and one write of q, k and v
  pattern: elementwise
  pitfalls:
    - A slot's offset exceeds 2^31 in a large cache.
    - q, k and v may be views of one projection, each with its own strides.
  tips:
    - Give a program several heads of one token, which share their angles.

decode_attention:
  aliases: [paged_attention]
  signature: decode_attention(q, k_cache, v_cache, pages, lengths)
  formula: softmax(q k^T / sqrt(D)) v for one query, over the first `lengths` tokens of a sequence's pages
  traffic: one read of the keys and values up to each length
  pattern: fused
  pitfalls:
    - Past a length the cache may hold NaN. Mask the load of the values, since 0 times NaN is NaN.
    - Reading the lengths on the host waits for the GPU, and breaks CUDA graphs.
  tips:
    - Let one program handle all query heads that share a KV head, as the rows of a tl.dot.
    - With few sequences, split each among programs and merge their sums in a second kernel.

int4_matmul:
  signature: int4_matmul(x, packed, scales, zeros)
  formula: x times the transpose of (nibble - 8) * scale + zero, with a scale and a zero for every 128 weights
  traffic: one read of the weights, at half a byte each
  pattern: matmul
  pitfalls:
    - The high nibble of a byte comes first.
  tips:
    - Unpacking takes as long as reading. Mask a nibble into a float's mantissa instead of converting it.

norm_linear:
  signature: norm_linear(x, norm, weight, eps)
  formula: rms_norm(x) @ weight.T, for a few rows
  traffic: one read of the weights
  pattern: fused
  pitfalls:
    - Add up the squares in float32, and divide by K, not by the block's size.
  tips:
    - Apply the norm's scale to the result, so that one pass is enough.

norm_swiglu:
  signature: norm_swiglu(x, norm, gate, up, eps)
  formula: silu(h @ gate.T) * (h @ up.T) with h = rms_norm(x), for a few rows
  traffic: one read of both weights
  pattern: fused
  pitfalls:
    - The norm's scale has to be applied before the SiLU, to both matmuls.
  tips:
    - Give a program the same rows of both weights.

linear_add:
  signature: linear_add(x, weight, residual)
  formula: residual + x @ weight.T, for a few rows
  traffic: one read of the weights
  pattern: fused
  pitfalls:
    - With launch_pdl, the residual may also come from the previous kernel. Load it after gdc_wait().
  tips:
    - One row gains nothing from the tensor cores. Use many small programs, each with a few rows of the weights.

mm:
  signature: torch.mm(a, b)
  formula: the sum over k of a[m, k] b[k, n]
  traffic: one read of a and of b, one write, and 2 M N K operations
  pattern: matmul
  pitfalls: *products
  tips: *tiles
  spec:
    reference: torch.mm
    inputs: {a: {shape: [M, K]}, b: {shape: [K, N]}}
    dtypes: [float32, float16, bfloat16]
    workloads: [{M: 4096, K: 4096, N: 4096, dtype: bfloat16}]
  code: {result: total, da: "forward(upstream, b.t())", db: "forward(a.t(), upstream)"}

silu:
  aliases: [swish]
  signature: torch.nn.functional.silu(x)
  formula: x * sigmoid(x)
  traffic: one read and one write
  pattern: elementwise
  pitfalls: &sigmoid
    - exp(x) / (1 + exp(x)) is NaN for large x, whereas 1 / (1 + exp(-x)) is not.
  tips: *at_the_floor
  spec: &unary
    reference: torch.nn.functional.silu
    inputs: {x: {shape: ["...", N]}}
    dtypes: [float32, float16, bfloat16]
    workloads: [{N: 67108864, dtype: bfloat16}]
  code: {result: x * tl.sigmoid(x), dx: upstream * tl.sigmoid(x) * (1 + x * tl.sigmoid(-x))}

vector_div:
  aliases: [div]
  signature: torch.div(x, y)
  formula: x / y
  traffic: two reads and one write of N elements
  pattern: elementwise
  pitfalls:
    - Divide in float32. A reciprocal in half precision, multiplied by x, rounds twice and overflows early.
    - x / 0 is infinite and 0 / 0 is NaN, as in torch, so add no epsilon.
  tips: *at_the_floor
  spec:
    reference: torch.div
    inputs: {x: {shape: [N]}, y: {shape: [N]}}
    dtypes: [float32, float16, bfloat16]
    workloads: [{N: 67108864, dtype: bfloat16}]
  code: {result: x / y, dx: upstream / y, dy: -upstream * (x / y) / y}

sigmoid:
  signature: torch.sigmoid(x)
  formula: 1 / (1 + exp(-x))
  traffic: one read and one write
  pattern: elementwise
  pitfalls: *sigmoid
  tips: *at_the_floor
  spec: {<<: *unary, reference: torch.sigmoid}
  code: {result: tl.sigmoid(x), dx: upstream * tl.sigmoid(x) * tl.sigmoid(-x)}

vector_norm:
  aliases: [norm, l2_norm]
  signature: torch.linalg.vector_norm(x, dim=-1)
  formula: sqrt(sum x^2)
  traffic: one read
  pattern: reduction
  pitfalls: &squares
    - Squares overflow float16, so cast first.
  tips: *splitting
  spec: &by_rows
    reference: torch.linalg.vector_norm
    inputs: {x: {shape: [M, N]}, dim: {value: -1, keyword: true}}
    dtypes: [float32, float16, bfloat16]
    workloads: [{M: 16384, N: 4096, dtype: bfloat16}]
  code: {term: x * x, result: tl.sqrt(total), dx: "upstream * tl.where(total == 0, 0.0, x / tl.sqrt(total))"}

normalize:
  signature: torch.nn.functional.normalize(x, dim=-1, eps=1e-6)
  formula: x / max(sqrt(sum x^2), eps)
  traffic: one read and one write
  pattern: fused
  pitfalls: *squares
  tips:
    - Hold a row of up to 16,384 in registers, which saves the second read.
  spec:
    <<: *by_rows
    reference: torch.nn.functional.normalize
    inputs: {x: {shape: [M, N]}, dim: {value: -1, keyword: true}, eps: {value: 1.0e-6, keyword: true}}
  code:
    term: x * x
    result: x / tl.maximum(tl.sqrt(total), eps)
    projection: upstream * x
    dx: (upstream - tl.where(tl.sqrt(total) < eps, 0.0, x * projected / total)) / tl.maximum(tl.sqrt(total), eps)
