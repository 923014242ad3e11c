"""Installed outside the checkout, from a wheel or from a git URL, the package generates with its own model."""

import os
import shutil
import subprocess
import sys

from helpers import ROOT

ALONE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]


def call(*command, **options):
    return subprocess.check_output([str(part) for part in command], text=True, **options)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_working_package(tmp_path):
    clone = tmp_path / "a-clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "shared"))
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd=clone)
    pip = sys.executable, "-m", "pip"
    call(*pip, "wheel", *ALONE, "--wheel-dir", tmp_path, clone)
    for name, source in (("from-wheel", next(tmp_path.glob("*.whl"))), ("from-git", f"git+{clone.as_uri()}")):
        call(*pip, "install", *ALONE, "--no-compile", "--target", tmp_path / name, source)
    site = tmp_path / "from-wheel"
    assert contents(site / "rwkv7") == contents(tmp_path / "from-git" / "rwkv7")

    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    options = ["--temperature", "0", "--max-new-tokens", "8"]
    story = call(site / "bin" / "rwkv7", "generate", "Once upon a", *options, cwd=tmp_path, env=environment)
    assert story.startswith("Once upon a time")
    assert any((site / "rwkv7").glob("*.safetensors"))
