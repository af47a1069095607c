"""Reads the CONFIGS of a kernel file that has been imported."""

import inspect
import json
from types import ModuleType

from kernelmill.execution.worker.messages import Reply

_MOST_CONFIGS = 1024


def offered_by(module: ModuleType) -> Reply:
    """A file may use the name for something else, such as the configs of triton.autotune, and that is no fault."""
    configs = getattr(module, "CONFIGS", None)
    if not (isinstance(configs, list | tuple) and configs and all(isinstance(config, dict) for config in configs)):
        return Reply(untuned="CONFIGS is not a list of dicts")
    parameter = inspect.signature(module.solve).parameters.get("config")
    if not parameter or parameter.default is not None:
        return Reply(untuned="`solve` has no `config=None`")
    if len(configs) > _MOST_CONFIGS:
        return Reply(untuned=f"CONFIGS has {len(configs)} entries, and {_MOST_CONFIGS} is the most")
    try:
        return Reply(offered=json.loads(json.dumps(configs, default=repr, ensure_ascii=False).encode()))
    except (TypeError, ValueError) as error:
        return Reply(untuned=f"CONFIGS cannot be written down: {error}")
