from kernelmill.workspace.container.binds import workspace_binds


def test_a_history_that_is_kept_elsewhere_is_bound(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(workspace.root)
    (tmp_path / "backed up").mkdir()
    (workspace.root / "reports/nvidia-h200").mkdir(parents=True)
    (workspace.root / "reports/nvidia-h200/history").symlink_to(tmp_path / "backed up")
    assert str(tmp_path / "backed up") in workspace_binds()
