def reference(x, alpha, gamma, beta):
    scaled = gamma * (alpha * x).tanh()
    return scaled if beta is None else scaled + beta
