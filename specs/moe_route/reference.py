"""Each token's k likeliest experts, the likeliest first, and their probabilities scaled to add up to 1."""


def reference(logits, k):
    weights, experts = logits.float().softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), experts
