"""The manual's examples run, and its links lead somewhere.

A page's examples run in order, in this process, in a clone that has a small stand-in for each model and file that they
name. Other tests run the lines that install, serve and evaluate, and the capture of a training step.
"""

import glob
import re
import runpy
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoint_fixtures import save, world_checkpoint
from helpers import ROOT
from manual import examples, link_clone
from recurrence import draw

import rwkv7
from rwkv7.cli import main
from rwkv7.cli.arguments import build_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "Once upon a time there was a king.\nHe had three sons and a cat.\n"
BRIEFLY = {
    "generate": "--max-new-tokens 3",
    "chat": "--max-new-tokens 3",
    "examples/finetune.py": "--steps 1 --batch 1 --length 8",
    "examples/train.py": "--epochs 1 --layers 1 --width 64 --length 8",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """What to put at each path that an example reads, by a pattern of its name."""
    folder = tmp_path_factory.mktemp("stand-ins")
    (folder / "text.txt").write_text(TEXT)
    rwkv7.convert(world_checkpoint(folder), folder / "model")
    state = {f"blocks.{layer}.att.time_state": torch.randn(1, 64, 64) for layer in range(2)}
    return {
        r"[\w/*]+\.txt": folder / "text.txt",
        r"(path/to/)?model\.pth": folder / "world.pth",
        r"state\.pth": save(state, folder / "state.pth"),
        r"path/to/model|RWKV/[\w.-]+": folder / "model",
    }


def place(stand_ins, code):
    for word in re.findall(r"[\w/*.-]+", code):
        path = Path(word.replace("*", "one"))
        for pattern, target in stand_ins.items():
            if re.fullmatch(pattern, word) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(target)


def assumed_names():
    """What fragments take for granted."""
    operands = dict(zip(["r", "w_log", "k", "v", "a", "b"], draw(1, 5), strict=True))
    ids = torch.randint(1, 65000, (1, 9))
    return operands | {"rwkv7": rwkv7, "torch": torch, "state": None, "ids": ids}


def run_shell(script):
    for line in script.replace("\\\n", "").splitlines():
        for command in line.split(" && "):
            words = [path for word in shlex.split(command, comments=True) for path in sorted(glob.glob(word)) or [word]]
            with ExitStack() as stack:
                streams = {"<": "stdin.txt"}
                while len(words) > 2 and words[-2] in ("<", ">"):
                    streams[words[-2]], words = words[-1], words[:-2]
                stack.enter_context(mock.patch("sys.stdin", stack.enter_context(open(streams["<"]))))
                if ">" in streams:
                    stack.enter_context(redirect_stdout(stack.enter_context(open(streams[">"], "w"))))
                run_command(words)


def run_command(words):
    match words:
        case [] | ["pytest" | "lm_eval", *_]:
            pass
        case ["pip", "install", *requirements]:
            for package, extras in re.findall(r"([\w.]+)\[([\w,]+)\]", " ".join(requirements)):
                for extra in extras.split(","):
                    if package == ".":
                        assert f"\n{extra} = [" in Path("pyproject.toml").read_text()
                    else:
                        assert extra in metadata(package).get_all("Provides-Extra")
        case ["rwkv7", "serve", *_]:
            build_parser().parse_args(words[1:])
        case ["rwkv7", name, *options]:
            assert main([name, *options, *BRIEFLY.get(name, "").split()]) == 0
        case ["python", script, *_] if script.startswith("benchmarks/"):  # They need a GPU, or minutes.
            assert Path(script).is_file()
        case ["python", script, *options]:
            with mock.patch.object(sys, "argv", [script, *options, *BRIEFLY.get(script, "").split()]):
                runpy.run_path(script, run_name="__main__")
            if "--output" in options:  # It must be there, and another example may want the name.
                Path(output := options[options.index("--output") + 1]).rename(f"{output}.done")
        case _:
            pytest.fail(f"there is no way to run {shlex.join(words)}")


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(link_clone(tmp_path))
    Path("stdin.txt").write_text(TEXT)
    names = assumed_names()
    for kind, code in examples(page):
        place(stand_ins, code)
        capsys.readouterr()
        if kind == "sh":
            run_shell(code)
        elif not re.search(r"OpenAI\(|torch\.cuda\.", code):
            exec(code.replace('"cuda"', '"cpu"'), names)
            assert capsys.readouterr().out.strip() or "print(" not in code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
