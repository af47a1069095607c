"""Works out a spec from code: a torch function with example inputs, or a KernelBench problem."""
