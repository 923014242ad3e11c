"""The commands, called in this process wherever that shows the same as a new one."""

import json
import math
import signal
import subprocess
import sys
from io import StringIO

import pytest
import torch
import torch.nn.functional as F
from checkpoint_fixtures import assert_holds, original_weights, save, world_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv7
from rwkv7.checkpoints import writing
from rwkv7.cli import chat, generate, main, models, score
from rwkv7.cli.arguments import build_parser

TEXT = "Once upon a time there was a king.\n\nHe said: “你好” 🦜\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return world_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def loaded(source):
    return rwkv7.load(source)


@pytest.fixture
def run(loaded, capsys, monkeypatch, tmp_path):
    """Runs a command on the model that is already loaded, and returns what it printed."""
    for command in (chat, generate, score):
        monkeypatch.setattr(command, "open_model", lambda args: loaded)

    def run(*argv, stdin=b"", status=0):
        (tmp_path / "stdin").write_bytes(stdin)
        capsys.readouterr()
        with open(tmp_path / "stdin") as file:
            monkeypatch.setattr(sys, "stdin", file)
            assert main([str(argument) for argument in argv]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.fixture
def script(loaded):
    """Makes the model say the given ids in turn. Returns the list of what it reads in each pass."""
    model, hooks = loaded[0], []

    def script(ids):
        ids, read = iter(ids), []
        hooks.append(model.rwkv7.emb.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].tolist())))
        hooks.append(
            model.head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(next(ids)), 1e4))
        )
        return read

    yield script
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    ("argv", "status"), [(["--help"], 0), (["chat", "--help"], 0), ([], 2), (["generate", "--top-p", "2"], 2)]
)
def test_help_and_usage_errors_do_not_wait_for_torch(argv, status):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rwkv7.cli", *argv], capture_output=True, text=True
    )
    assert result.returncode == status
    assert "usage: rwkv7" in result.stdout + result.stderr
    assert "torch" not in result.stderr


def test_generate_loads_a_model_and_continues_a_new_document(source, loaded, capsys):
    model, tokenizer = loaded
    expected = model.generate(torch.tensor([[0, *tokenizer.encode("Once upon")]]), max_new_tokens=5)[0]
    options = ["--model", str(source), "--device", "cpu", "--temperature", "0", "--max-new-tokens", "5"]
    assert main(["generate", "Once upon", *options]) == 0
    assert capsys.readouterr().out == tokenizer.decode(expected[1:]) + "\n"


def test_generate_streams_whole_characters_past_blank_lines(run, script, loaded):
    text = " 똠방각하 🦜\n\nUser: 龘"
    read = script([*loaded[1].encode(text), 0])
    assert run("generate", stdin=b"\xef\xbb\xbfOne\r\ntwo\r\n") == f"One\ntwo{text}\n"
    assert read[0] == [0, *loaded[1].encode("One\ntwo")]


def test_a_seed_repeats_the_output(run):
    outputs = [run("generate", "Hi", "--max-new-tokens", 4, *seed) for seed in (["--seed", 1], ["--seed", 1], [], [])]
    assert outputs[0] == outputs[1]
    assert len(set(outputs)) == 3


def test_a_file_of_prompts_gives_what_each_gives_alone(run, tmp_path):
    prompts, options = ["Once upon a time", "你好", "The"], ["--temperature", 0, "--max-new-tokens", 3]
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
    lines = run("generate", "--prompts", tmp_path / "prompts.txt", "--batch-size", 2, *options).splitlines()
    assert [row["prompt"] + row["completion"] + "\n" for row in map(json.loads, lines)] == [
        run("generate", prompt, *options) for prompt in prompts
    ]


def test_chat_reads_each_token_of_the_conversation_once(run, script, loaded):
    tokenizer = loaded[1]
    replies = [" One.\n\nUse it.", " Two.", " a b c d e f g h i j\n\n", " Four."]
    endings = ["\n\nUser:", tokenizer.eos_token, "", tokenizer.eos_token]  # The third runs into the limit.
    ids = [tokenizer.encode(reply + ending) for reply, ending in zip(replies, endings, strict=True)]
    read = script(index for reply in ids for index in reply)
    printed = run("chat", "--system", "Be brief.", "--max-new-tokens", len(ids[2]), stdin=b"A\n\nB\r\nC\nD")
    assert printed == "".join(f"Assistant:{reply}\n" for reply in replies)
    turns = "".join(f"\n\nUser: {user}\n\nAssistant:{reply}" for user, reply in zip("ABCD", replies, strict=True))
    assert (
        tokenizer.decode([index for piece in read for index in piece])
        == f"{tokenizer.bos_token}System: Be brief.{turns}"
    )


def table(output):
    return {line[:15].strip(): line[15:] for line in output.splitlines()}


@pytest.mark.parametrize("mode", [[], ["--token-by-token"]])
def test_score(run, loaded, monkeypatch, tmp_path, mode):
    model, tokenizer = loaded
    text = TEXT * 9
    ids = torch.tensor([0, *tokenizer.encode(text)])
    with torch.no_grad():
        losses = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    monkeypatch.setattr(score, "BLOCK_CHARACTERS", 100)
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    report = {name: float(value) for name, value in table(run("score", tmp_path / "windows.txt", *mode)).items()}
    assert report.pop("perplexity") == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    size, ordered = len(text.encode()), losses.sort().values
    expected = {"tokens": len(losses), "bytes": size, "loss": losses.mean().item()}
    expected["bits per byte"] = losses.sum().item() / math.log(2) / size
    expected |= {f"loss p{p}": ordered[math.ceil(len(losses) * p / 100) - 1].item() for p in (90, 99)}
    assert report == pytest.approx(expected, abs=6e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.sampled_from([TEXT, "龘靐🦜", " " * 70, "-" * 33, "\ufffd", "\n"]), min_size=60), st.integers(150, 400)
)
def test_blocks_hold_the_ids_of_the_whole_text(loaded, pieces, size):
    text, tokenizer = "".join(pieces), loaded[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(score, "BLOCK_CHARACTERS", size)
        blocks = [ids for ids, _ in score.read_blocks(StringIO(text), tokenizer)]
    assert [index for ids in blocks for index in ids] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("argv", "stdin", "cause"),
    [
        (["score", "absent.txt"], b"", "No such file or directory: 'absent.txt'"),
        (["score", "-"], b"", "is empty"),
        (["score", "-"], TEXT.encode("utf-16"), "is not UTF-8"),
        (["generate", "--prompts", "-"], b"\n", "holds no prompts"),
        (["convert", "absent.pth", "out"], b"", "absent.pth: no such file"),
        (["doctor", "--device", "cuda:99"], b"", "no cuda:99 device"),
    ],
)
def test_errors_take_one_line(run, argv, stdin, cause):
    (line,) = run(*argv, stdin=stdin, status=1).splitlines()
    assert line.startswith(f"rwkv7 {argv[0]}: ")
    assert cause in line


@pytest.mark.parametrize(("kind", "package"), [("int8", "torchao"), ("fp8", "torchao"), ("nf4", "bitsandbytes")])
def test_a_model_is_quantised_on_request_and_its_saved_folder_opens(run, tmp_path, kind, package):
    pytest.importorskip(package)

    def opened(*options):
        return models.open_model(build_parser().parse_args(["score", "-", "--device", "cpu", *map(str, options)]))

    model, _ = opened("--quantize", kind, "--dtype", "bfloat16")
    assert type(model.rwkv7.blocks[0].ffn.key.weight).__module__.startswith(package)
    model.save_pretrained(tmp_path / "small")
    states = {f"blocks.{layer}.att.time_state": torch.randn(2, 64, 64).bfloat16().float() for layer in range(6)}
    again, tokenizer = opened("--model", tmp_path / "small", "--state", save(states, tmp_path / "state.pth"))
    assert torch.equal(again.rwkv7.blocks[5].att.time_state.float(), states["blocks.5.att.time_state"])
    ids = torch.tensor([tokenizer.encode("Once upon a")])
    for block in again.rwkv7.blocks:
        block.att.time_state.data.zero_()
    assert tokenizer.decode(again.generate(ids, max_new_tokens=1)[0]) == "Once upon a time"
    with pytest.raises(ValueError, match="quantised already"):
        opened("--model", tmp_path / "small", "--quantize", kind)
    assert "is quantised" in run("convert", tmp_path / "small", tmp_path / "out", status=1)


def test_convert(run, tmp_path):
    weights = original_weights()
    argv = "convert", save(weights, tmp_path / "m.pth"), tmp_path / "out"
    run(*argv)
    assert "already exists" in run(*argv, status=1)
    run(*argv, "--overwrite", "--dtype", "float32")
    assert_holds(rwkv7.load(tmp_path / "out")[0], {name: tensor.float() for name, tensor in weights.items()})


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_a_conversion_cleanly(run, tmp_path, monkeypatch, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    monkeypatch.setattr(writing, "save_file", lambda *args, **kwargs: signal.raise_signal(getattr(signal, name)))
    assert run("convert", save(original_weights(), tmp_path / "m.pth"), tmp_path / "out", status=130) == "\n"
    assert {path.name for path in tmp_path.iterdir()} == {"m.pth", "stdin"}


@pytest.mark.parametrize(
    ("device", "capability", "dtype"),
    [("cpu", None, "float32"), ("mps", None, "float16"), ("cuda", (7, 5), "float16"), ("cuda", (8, 0), "bfloat16")],
)
def test_the_default_dtype(monkeypatch, device, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert models.choose_dtype(None, torch.device(device)) == getattr(torch, dtype)


def test_doctor(run):
    report = table(run("doctor", "--device", "cpu"))
    assert torch.__version__.startswith(report["torch"])
    assert report["prefill"].startswith("PyTorch, because ")
