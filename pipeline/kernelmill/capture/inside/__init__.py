"""What runs in the captured script's own Python, which may have torch and nothing else that kernelmill needs."""
