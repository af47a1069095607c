# Mutants that compute the same as their original on every input that the spec allows; and, by how their names
# begin, those in code that only a GPU reaches.
- why: Only one operand's padding changes. Along K it meets the other operand's zeros, so each such product is still 0;
    along M and N it reaches only results that the store masks.
  changes:
  - 'matmul v1 matmul_tiled: tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
    -> tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=1.0)'
  - 'matmul v1 matmul_tiled: tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
    -> tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=1.0)'
  - 'matmul v2 matmul_banded: tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
    -> tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=1.0)'
  - 'matmul v2 matmul_banded: tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
    -> tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=1.0)'
  - 'matmul v5 matmul_slice: tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
    -> tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=1.0)'
  - 'matmul v4 matmul_slice: tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
    -> tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=1.0)'
  - 'matmul v5 matmul_slice: tl.load(b_ptr + offs_b, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
    -> tl.load(b_ptr + offs_b, (offs_k[:, None] < K) & (offs_n < N), other=1.0)'
  - 'linear_relu v1 product: tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
    -> tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=1.0)'
  - 'linear_relu v4 linear_relu_tiled: tl.load(w_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=0.0)
    -> tl.load(w_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=1.0)'
  - 'fp8_rowwise_matmul v1 fp8_widened: tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
    -> tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=1.0)'
  - 'fp8_rowwise_matmul v1 fp8_widened: tl.load(b_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=0.0)
    -> tl.load(b_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=1.0)'
  - 'grouped_matmul v3 multiply_tile: tl.load(w_columns + far_k[:, None] * stride_wk, inside[:, None] & (offs_n < N), other=0.0)
    -> tl.load(w_columns + far_k[:, None] * stride_wk, inside[:, None] & (offs_n < N), other=1.0)'
  - 'conv2d v3 convolve_by_runs: tl.load(filters + (r * run + offs_k[:, None]), (offs_k[:, None] < run) & (offs_n < K), other=0.0)
    -> tl.load(filters + (r * run + offs_k[:, None]), (offs_k[:, None] < run) & (offs_n < K), other=1.0)'
- why: The spec allows 2^16 rows of at most 1600 values, so 32 bits hold every offset.
  changes:
  - 'grouped_matmul v3 multiply_tile: top.to(tl.int64) -> top.to(tl.int32)'
- why: The spec limits each matrix to 2^30 elements, so 32 bits hold every offset.
  changes:
  - 'matmul v1 matmul_tiled: tl.program_id(0).to(tl.int64) -> tl.program_id(0).to(tl.int32)'
- why: This kernel gets at most 2^18 rows of 2^13 elements, so 32 bits hold every offset.
  changes:
  - 'layer_norm v4 norm_on_chip: tl.program_id(0).to(tl.int64) -> tl.program_id(0).to(tl.int32)'
- why: The padding is multiplied by a factor that is 0 in the same lanes, the posterior or the potential.
  changes:
  - 'variational_free_energy v1 free_energy: tl.load(o_ptr + row * D + offs_d, offs_d < D, other=0.0)
    -> tl.load(o_ptr + row * D + offs_d, offs_d < D, other=1.0)'
  - 'variational_free_energy v1 free_energy: tl.load(like_ptr + row * D + offs_d, offs_d < D, other=0.0)
    -> tl.load(like_ptr + row * D + offs_d, offs_d < D, other=1.0)'
  - 'variational_free_energy v1 free_energy: tl.load(p_ptr + row * D + offs_d, offs_d < D, other=0.0)
    -> tl.load(p_ptr + row * D + offs_d, offs_d < D, other=1.0)'
  - 'belief_propagation v1 load_incoming: tl.load(ptrs, (offs_n < N) & (offs_s < S), other=1.0)
    -> tl.load(ptrs, (offs_n < N) & (offs_s < S), other=0.0)'
- why: It guards against a target that is no class, which the spec does not allow.
  changes:
  - 'cross_entropy v3 row_loss: (target >= 0) & (target < N) -> target < N'
  - 'cross_entropy v3 row_loss: (target >= 0) & (target < N) -> target >= 0'
  - 'cross_entropy v3 row_loss: tl.load(logits_ptr + row * N + target, (target >= 0) & (target < N), other=float(''nan'')) -> tl.load(logits_ptr + row * N + target)'
- why: Both body and the steps are multiples of 16, so no step begins at body - 1.
  changes:
  - 'cross_entropy v3 peak_and_total: range(0, body, BLOCK_N) -> range(0, body - 1, BLOCK_N)'
- why: A total's first value is multiplied by exp(LOWEST - a real maximum), which is 0.
  changes:
  - 'cross_entropy v3 peak_and_total: tl.zeros([BLOCK_N // GROUP], tl.float32) -> tl.full([BLOCK_N // GROUP], 0.001, tl.float32)'
  - 'softmax v5 softmax_long: tl.zeros([BLOCK_N // GROUP], tl.float32) -> tl.full([BLOCK_N // GROUP], 0.001, tl.float32)'
  - 'softmax v4 softmax_long: tl.zeros([BLOCK_N // GROUP], tl.float32) -> tl.full([BLOCK_N // GROUP], 0.001, tl.float32)'
- why: It changes only how a sum is split. The grid follows from the span, whichever multiple of the block that is.
  changes:
  - 'sum v3 span_for: triton.cdiv(K, block_k) -> (K) // (block_k)'
  - 'sum v3 span_for: triton.cdiv(R, splits * block_r) -> (R) // (splits * block_r)'
  - 'mean v3 span_for: triton.cdiv(K, block_k) -> (K) // (block_k)'
  - 'mean v3 span_for: triton.cdiv(R, splits * block_r) -> (R) // (splits * block_r)'
- why: The lanes past S have a potential of 0. They read less than one message further, and the last message, from a node to
    itself, is along no edge.
  changes:
  - 'belief_propagation v3 load_incoming: edges & (offs_s < S) -> edges'
- why: There are no more waves than tiles, so at least one program starts, and the programs share out all tiles.
  changes:
  - 'matmul v5 multiply_by_tma: triton.cdiv(tiles, waves) -> (tiles) // (waves)'
  - 'linear_relu v3 by_tma: triton.cdiv(tiles, waves) -> (tiles) // (waves)'
  - 'fp8_rowwise_matmul v3 multiply_in_halves: triton.cdiv(tiles, waves) -> (tiles) // (waves)'
- why: It changes only which configuration is chosen, and each computes the whole result.
  changes:
  - 'matmul v5 default_config: triton.cdiv(N, 64) -> (N) // (64)'
  - 'conv2d v3 default_config: triton.cdiv(K, width) -> (K) // (width)'
  - 'conv2d v3 default_config: triton.cdiv(pixels, height) -> (pixels) // (height)'
  - 'conv2d v3 default_config: triton.cdiv(triton.cdiv(pixels, height) * triton.cdiv(K, width), sms) -> (triton.cdiv(pixels, height) * triton.cdiv(K, width)) // (sms)'
- why: The spec fixes the layout, in which the permuted tensor is contiguous already.
  changes:
  - 'conv2d v1 solve: x.permute(0, 2, 3, 1).contiguous() -> x.permute(0, 2, 3, 1)'
  - 'conv2d v1 solve: weight.permute(0, 2, 3, 1).contiguous() -> weight.permute(0, 2, 3, 1)'
  - 'conv2d v3 solve: x.permute(0, 2, 3, 1).contiguous() -> x.permute(0, 2, 3, 1)'
  - 'conv2d v2 solve: x.permute(0, 2, 3, 1).contiguous() -> x.permute(0, 2, 3, 1)'
- why: Both K and the steps are multiples of 16, so no step begins at K - 1.
  changes:
  - 'fp8_rowwise_matmul v1 fp8_widened: range(0, K, BLOCK_K) -> range(0, K - 1, BLOCK_K)'
  - 'fp8_rowwise_matmul v2 fp8_banded: range(0, K, TERMS) -> range(0, K - 1, TERMS)'
- why: The first tile holds a key that every row sees, so the first mass is multiplied by exp(-inf), which is 0.
  changes:
  - 'attention v1 attend: tl.zeros((BLOCK,), tl.float32) -> tl.full((BLOCK,), 0.001, tl.float32)'
- why: Past K the other factor is 0, and columns past N are not stored.
  changes:
  - 'fp8_rowwise_matmul v2 fp8_banded: tl.load(b_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=0.0) -> tl.load(b_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=1.0)'
- why: Lane G reads the last end as its start. Its own end is 0, so it has no tiles, and it comes after every lane that has.
  changes:
  - 'grouped_matmul v3 find_rows: groups < G -> groups <= G #2'
- why: It is part of a Gluon kernel, which the interpreter cannot run.
  only_on_a_gpu:
  - 'linear_relu v4 multiply_rows:'
  - 'linear_relu v4 solve: triton.cdiv(tiles,'
  - 'linear_relu v4 load_tiles:'
  - 'linear_relu v4 rounded_relu:'
  - 'linear_relu v4 halves:'
  - 'linear_relu v4 store_half:'
  - 'linear_relu v4 start_product:'
  - 'linear_relu v4 finish_product:'
  - 'linear_relu v4 new_barriers:'
  - 'linear_relu v4 new_buffers:'
  - 'linear_relu v4 linear_relu_deferred:'
  - 'linear_swiglu v4 multiply_rows:'
  - 'linear_swiglu v4 store_quarter:'
  - 'linear_swiglu v4 tile_corner:'
- why: The masked lanes of y are multiplied by those of dy, which are 0, and are not stored.
  changes:
  - 'softmax v5 gradient_on_chip: tl.load(y_ptr + offs, inside, other=0.0) -> tl.load(y_ptr + offs, inside, other=1.0)'
  - 'softmax v5 gradient_sweeping: tl.load(y_ptr + row_start + offs_n, offs_n < N, other=0.0) -> tl.load(y_ptr + row_start + offs_n, offs_n < N, other=1.0)'
  - 'softmax v4 gradient_sweeping: tl.load(y_ptr + row_start + offs_n, offs_n < N, other=0.0) -> tl.load(y_ptr + row_start + offs_n, offs_n < N, other=1.0)'
  - 'softmax v4 gradient_on_chip: tl.load(y_ptr + offs, inside, other=0.0) -> tl.load(y_ptr + offs, inside, other=1.0)'
- why: Any positive number of programs shares out the rows, and a row has at most 64 blocks for the 4 * sms.
  changes:
  - 'rms_norm v3 backward_by_columns: triton.cdiv(4 * sms, triton.cdiv(N, block_n)) -> (4 * sms) // (triton.cdiv(N, block_n))'
- why: The edge is a multiple of the step.
  changes:
  - 'attention v3 attend: range(0, edge, BLOCK_N) -> range(0, edge - 1, BLOCK_N)'
- why: Only a target that the spec does not allow is masked there.
  changes:
  - "cross_entropy v3 row_loss: tl.load(logits_ptr + row * N + target, (target >= 0) & (target < N), other=float('nan')) -> tl.load(logits_ptr + row * N + target, (target >= 0) & (target < N), other=0.0)"
- why: Past K the other factor is 0, and rows past the group's end are not stored.
  changes:
  - 'grouped_matmul v1 multiply_strip: tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < end) & (offs_k[None, :] < K), other=0.0) -> tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < end) & (offs_k[None, :] < K), other=1.0)'
- why: At 0 the tail is exactly one half, and so is the rest.
  changes:
  - 'gelu v3 exact_share: x < 0 -> x <= 0'
- why: A row with a rim is at least as long as the tile, so a program has one row, and none is past M.
  changes:
  - 'softmax v5 softmax_on_chip: offs_m < M -> offs_m <= M #2'
  - 'softmax v5 softmax_on_chip: (offs_m < M) & (edge < N) -> edge < N'
  - 'softmax v5 softmax_on_chip: (offs_m < M) & (edge < N) -> edge < N #2'
- why: Both body and the steps are multiples of 8, so no step begins at body - 1.
  changes:
  - 'softmax v5 softmax_long: range(0, body, BLOCK_N) -> range(0, body - 1, BLOCK_N)'
  - 'softmax v5 softmax_long: range(0, body, BLOCK_N) -> range(0, body - 1, BLOCK_N) #2'
- why: The result differs only in the sign of a zero.
  changes:
  - 'relu v3 relu: x < 0 -> x <= 0'
- why: The first tile multiplies it by exp2(-inf), which is 0.
  changes:
  - 'attention v3 attend: tl.zeros((BLOCK_M, D), tl.float32) -> tl.full((BLOCK_M, D), 0.001, tl.float32)'
  - 'attention v3 attend: tl.zeros((BLOCK_M,), tl.float32) -> tl.full((BLOCK_M,), 0.001, tl.float32)'
  - 'decode_attention v3 attend: tl.zeros([HEADS, BLOCK_D], tl.float32) -> tl.full([HEADS, BLOCK_D], 0.001, tl.float32)'
- why: Every lane that is stored is overwritten first.
  changes:
  - 'moe_route v1 route: tl.zeros([BLOCK_K], tl.int32) -> tl.full([BLOCK_K], 0.001, tl.float32)'
- why: The value is 0 or 1, which float16 holds.
  changes:
  - 'belief_propagation v3 counted_factor: (count == 0).to(tl.float32) -> (count == 0).to(tl.float32).to(tl.float16).to(tl.float32)'
- why: The padding is multiplied by that of the other factor, which is 0.
  changes:
  - 'decode_attention v1 attend: tl.load(q_ptr + tl.program_id(0) * D + offs_d, offs_d < D, other=0.0) -> tl.load(q_ptr + tl.program_id(0) * D + offs_d, offs_d < D, other=1.0)'
  - 'softmax v5 gradient_sweeping: tl.load(dy_ptr + row_start + offs_n, offs_n < N, other=0.0) -> tl.load(dy_ptr + row_start + offs_n, offs_n < N, other=1.0)'
- why: Row M is loaded as zeros, and eps is positive, so it adds 0.
  changes:
  - 'add_rms_norm v3 gradients: offs_m < M -> offs_m <= M #2'
  - 'layer_norm v4 gradients_on_chip: offs_m < M -> offs_m <= M #2'
  - 'rms_norm v3 gradients_on_chip: offs_m < M -> offs_m <= M #2'
- why: The divisor is 1.
  changes:
  - 'add_rms_norm v1 AddRMSNorm: triton.cdiv(M, block_m) -> (M) // (block_m)'
- why: A result of torch.mm is contiguous already.
  changes:
  - 'linear_swiglu v1 LinearSwiGLU: ups.contiguous() -> ups'
- why: It changes only the size of a chunk, which stays 1 or more.
  changes:
  - 'linear_cross_entropy v4 in_chunks: triton.cdiv(M, triton.cdiv(M, max(LOGITS_AT_ONCE // N, 1))) -> (M) // (triton.cdiv(M, max(LOGITS_AT_ONCE // N, 1)))'
- why: It changes only what is prefetched.
  changes:
  - 'linear_add v3 multiply: first * K -> (first) * N'
  - 'norm_swiglu v3 multiply: first * K -> (first) * N #2'
- why: A lane past E ranks no higher than any expert, a tie goes to the first, and k is at most E.
  changes:
  - 'moe_route v2 route: tl.where(offs_e < E, tl.where(odds == odds, odds, 2.0), -1.0) -> tl.where(odds == odds, odds, 2.0)'
