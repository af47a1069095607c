"""How fast is the kernel, and why?"""
