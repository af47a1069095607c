"""Is the kernel right?"""
