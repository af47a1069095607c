import contextlib

import pytest

from kernelmill.errors import UsageError
from kernelmill.workspace.container import image
from kernelmill.workspace.settings import read_options


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELMILL_IMAGE_DIR", str(tmp_path / "images"))

    def chosen(installed=True, demanded=False, **config):
        monkeypatch.setattr(image, "runtime", lambda: "apptainer" if installed else None)
        return image.choose_image(read_options(config), None, demanded=demanded)[0]

    return chosen


@pytest.mark.parametrize("config", [{"installed": False}, {"container": "off"}, {"container": False}])
def test_when_the_host_is_used(choose, config):
    assert choose(**config) is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"installed": False, "container": "required"}, "not on the PATH"),
        ({"installed": False, "demanded": True}, "not on the PATH"),
        ({"demanded": True, "container": "off"}, "contradicts"),
        ({"image": "typo.sif"}, "no image at typo.sif"),
        ({"base": "./typo"}, "no such folder"),
    ],
)
def test_what_is_refused(choose, config, message):
    with pytest.raises(UsageError, match=message):
        choose(**config)


def test_each_base_and_each_url_has_an_image_of_its_own(choose):
    images = [choose(), choose(base="debian:12"), choose(base="."), choose(image="docker://team/image:1")]
    assert len({found.path for found in images}) == 4 and all(found.source for found in images)


def test_an_image_in_the_workspace_is_used_as_it_is(choose, tmp_path):
    (tmp_path / "containers").mkdir()
    (tmp_path / "containers/kernelmill.sif").touch()
    assert (str(choose().path), choose().source) == ("containers/kernelmill.sif", ())


@pytest.mark.parametrize(
    ("name", "works"), [("Zoë's ops", True), ('$(a) "b"', True), ("it's $(a)", False), ("a\\b", False)]
)
def test_a_workspace_whose_path_a_shell_would_read_as_code_is_refused(choose, tmp_path, monkeypatch, name, works):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with contextlib.nullcontext() if works else pytest.raises(UsageError, match="rename the folder"):
        assert choose()


@pytest.mark.parametrize(("subuid", "builds"), [("", False), ("other:1:1\n1234:100000:65536\n", True)])
def test_singularity_builds_only_with_fakeroot(tmp_path, monkeypatch, subuid, builds):
    program = tmp_path / "singularity"
    program.write_text('#!/bin/sh\n[ "$3" = --fakeroot ] && touch "$4"\n')
    program.chmod(0o755)
    (tmp_path / "subuid").write_text(subuid)
    monkeypatch.setenv("KERNELMILL_IMAGE_DIR", str(tmp_path))
    monkeypatch.setattr(image, "runtime", lambda: str(program))
    monkeypatch.setattr(image, "_SUBUID", tmp_path / "subuid")
    monkeypatch.setattr(image.os, "geteuid", lambda: 1234)
    chosen, why = image.choose_image(read_options({}), None)
    if chosen:
        image.build(chosen)
    assert (bool(chosen and chosen.path.exists()), "needs root or fakeroot" in why) == (builds, not builds)
