import shutil

import pytest

from kernelmill.bundle import PACKAGE
from kernelmill.errors import UsageError
from kernelmill.execution.host import Gpu
from kernelmill.workspace import settings
from kernelmill.workspace.settings import read_options, settle

H200 = Gpu("NVIDIA H200", "580.1", 143771)


def settled(gpu=None, **config):
    return settle(read_options(config), gpu)


@pytest.mark.parametrize(
    ("gpu", "config", "device", "kind"),
    [
        (None, {}, "cpu-interpreter", "interpreter"),
        (H200, {}, "nvidia-h200", "cuda"),
        (H200, {"device": "cpu-interpreter"}, "cpu-interpreter", "interpreter"),
        (None, {"device": "nvidia-h200"}, "nvidia-h200", "cuda"),  # a login node
    ],
)
def test_the_device(gpu, config, device, kind):
    found = settled(gpu, **config)
    assert (found.device, found.kind) == (device, kind)


def test_the_key_follows_driver_libraries_limit_and_judge(monkeypatch, tmp_path):
    keys = [settled(H200).key, settled(Gpu("NVIDIA H200", "590.0", 143771)).key, settled(H200, timeout=5).key]
    monkeypatch.setattr(settings, "software", lambda: {"torch": "99"})
    keys.append(settled(H200).key)
    monkeypatch.setattr(settings, "PACKAGE", shutil.copytree(PACKAGE, tmp_path / "copy"))
    assert settled(H200, ops="a,b", strict=True).key == keys[-1]
    (tmp_path / "copy/verify/tolerance/compare.py").write_text("NOISE_LIMIT = 1")
    assert len({*keys, settled(H200).key}) == 5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"op": "a"}, "try ops"),
        ({"strict": "maybe"}, "strict=maybe"),
        ({"device": "../x"}, "give a label"),
        ({"container": "yes"}, "'auto', 'required' or 'off'"),
        ({"nightly": True, "seed": 1}, "new seeds"),
        ({"image": "a.sif", "base": "debian:12"}, "leave one"),
        ({"timer": "wall"}, "'auto', 'cupti' or 'events'"),
        ({"memory": 0}, "memory=0"),
    ],
)
def test_a_bad_setting_is_refused(config, message):
    with pytest.raises(UsageError, match=message):
        read_options(config)
