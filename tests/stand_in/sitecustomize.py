"""In every process that has this folder on its PYTHONPATH, kernelmill's GPU is the stand-in of stand_in_gpu.py."""

import importlib.machinery
import sys

import stand_in_nvml


class Finder:
    """Waits for kernelmill to import its devices, so that a process that needs no torch imports none."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "pynvml":
            found = importlib.machinery.PathFinder.find_spec(name)
            run = found.loader.exec_module
            found.loader.exec_module = lambda module: (run(module), stand_in_nvml.install(module))
            return found
        is_sanitized = sys.orig_argv[-1] == name == "kernelmill.execution.worker.main"  # it comes from no fork server
        if name != "kernelmill.engine.judge" and not (is_sanitized and "stand_in_gpu" not in sys.modules):
            return None
        import stand_in_gpu

        stand_in_gpu.install(setattr)
        return importlib.machinery.PathFinder.find_spec(name, path)


sys.meta_path.insert(0, Finder)
