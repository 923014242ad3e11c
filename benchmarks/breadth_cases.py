"""What breadth.py times: a function for each interface, which yields its cases."""

import functools
import io
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from common import DEVICE, SHAPES, relative_error
from safetensors.torch import load_file
from speed import TOLERANCE, check_greedy, pytorch_path
from torch import Tensor

import rwkv7
from rwkv7 import Rwkv7Cache, Rwkv7ForCausalLM, cli, rwkv7_kernels

PROSE = Path(__file__).parent.parent.joinpath("LICENSE").read_text(encoding="utf-8")
SHORT, FEW = "The miller had three sons, and", 13
CHAT_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5}  # the defaults of `chat` and `serve`
COMMAND = sys.executable, "-m", "rwkv7.cli"
TIMEOUT = 300  # seconds


class Case(NamedTuple):
    feature: str
    input: str
    run: Callable[[], Any]
    check: Callable[[Any], object]  # Whether what `run` returned is right.
    tokens: int = 0  # generated, or else read
    rehearse: bool = True  # False where nothing is compiled


@dataclass
class Setup:
    scratch: Path
    size: str
    dtype: str
    rows: int
    length: int
    new: int
    port: int

    def __post_init__(self) -> None:
        self.pth, self.folder, self.state = (self.scratch / name for name in ("model.pth", "model", "state.pth"))
        self.placement = {"dtype": self.dtype, "device_map": DEVICE}
        self.options = ["--model", str(self.folder), "--dtype", self.dtype]

    def holds_weights(self, model: Rwkv7ForCausalLM) -> bool:
        name = f"blocks.{model.config.num_hidden_layers - 1}.att.output.weight"
        return torch.equal(model.rwkv7.get_parameter(name).cpu().bfloat16(), torch.load(self.pth, mmap=True)[name])


class Subject:
    """A model and its tokenizer, texts for them, and what plain `generate()` makes of those."""

    def __init__(self, setup: Setup, model: Rwkv7ForCausalLM | None = None) -> None:
        self.model = model or rwkv7.load(setup.folder, **setup.placement)[0]
        self.tokenizer = load_tokenizer(setup)
        words = self.tokenizer.encode(" ".join(PROSE.split()))
        self.long = self.tokenizer.decode((words * (1 + setup.length // len(words)))[: setup.length])
        self.ragged = [self.tokenizer.decode(words[row : 4 + row * 30 % 97 + row]).strip() for row in range(setup.rows)]
        self.batches = {"1 short prompt": ([SHORT], FEW), f"{setup.rows} ragged prompts": (self.ragged, setup.new)}

    def encode(self, texts: list[str], first: str = "") -> transformers.BatchEncoding:
        return self.tokenizer([first + text for text in texts], padding=True, return_tensors="pt").to(DEVICE)

    def continuations(self, texts: list[str], new: int, first: str = "", **options: Any) -> list[str]:
        inputs = self.encode(texts, first)
        output = self.model.generate(**inputs, max_new_tokens=new, **options)[:, inputs.input_ids.shape[1] :]
        return list(map(tidy, self.tokenizer.batch_decode(output, skip_special_tokens=True)))

    def replies(self, texts: list[str], new: int, **options: Any) -> list[str]:
        chats = self.tokenizer.apply_chat_template(list(map(chat, texts)), tokenize=False, add_generation_prompt=True)
        return self.continuations(chats, new, **options)

    def is_greedy(self, inputs: transformers.BatchEncoding, output: Tensor, new: int) -> bool:
        real = int(inputs.attention_mask[-1].sum())
        check_greedy(self.model, output[:, inputs.input_ids.shape[1] - real :], real)
        return output.shape[1] == inputs.input_ids.shape[1] + new

    def exact(self, ids: Tensor, **options: Any) -> Any:
        with pytorch_path(self.model):
            return self.model(ids, **options)


def load_tokenizer(setup: Setup) -> transformers.PreTrainedTokenizerFast:
    return transformers.AutoTokenizer.from_pretrained(setup.folder, trust_remote_code=True)


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def tidy(text: str) -> str:
    """Random weights spell broken characters, which streams hold back, and blanks, which replies lose."""
    return text.replace("\ufffd", "").strip()


def near(actual: Tensor, expected: Tensor) -> bool:
    return relative_error(actual, expected) < TOLERANCE


def tokenizer(setup: Setup) -> Iterator[Case]:
    world = load_tokenizer(setup)
    yield Case("load", "", lambda: load_tokenizer(setup), lambda x: x.encode(" Hello") == [36786], rehearse=False)
    scripts = "".join(map(chr, [*range(0x410, 0x450), *range(0x4E00, 0x5E00), *range(0x1F600, 0x1F640)]))
    texts = {"a sentence": SHORT, "227 kB of English": PROSE * 20, "253 kB of other scripts": scripts * 20}
    for name, text in (texts | {"200,000 spaces": " " * 200_000}).items():
        ids = world.encode(text)
        yield Case("encode", name, lambda t=text: world.encode(t), lambda x, t=text: world.decode(x) == t, len(ids))
        yield Case("decode", name, lambda ids=ids: world.decode(ids), text.__eq__, len(ids))
    lines = PROSE.splitlines() * 5
    encode, name = functools.partial(world, lines, padding=True, return_tensors="pt"), f"{len(lines):,} lines, padded"
    decode = functools.partial(world.batch_decode, skip_special_tokens=True)
    padded, tokens = encode().input_ids, int(encode().attention_mask.sum())
    yield Case("encode", name, encode, lambda x: decode(x.input_ids) == lines, tokens)
    yield Case("decode", name, lambda: decode(padded), lines.__eq__, tokens)
    for turns in (1, 301):
        messages = [*chat(SHORT), {"role": "assistant", "content": SHORT}] * turns
        yield Case(
            "chat template",
            f"{2 * turns} messages",
            lambda messages=messages: world.apply_chat_template(messages).input_ids,
            lambda ids, turns=turns: world.decode(ids).count(SHORT) == 2 * turns,
        )


def auto_classes(setup: Setup) -> Iterator[Case]:
    def load() -> Rwkv7ForCausalLM:
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(setup.folder, trust_remote_code=True, **setup.placement)

    subject = Subject(setup, load())
    model = subject.model
    yield Case("from_pretrained", "a folder", load, setup.holds_weights, rehearse=False)
    for name, (texts, new) in subject.batches.items():
        inputs = subject.encode(texts)
        last = subject.encode(texts[-1:]).input_ids
        generate = functools.partial(model.generate, attention_mask=inputs.attention_mask, max_new_tokens=new)
        yield Case(
            "logits",
            name,
            lambda inputs=inputs: model(**inputs).logits,
            lambda x, last=last: near(x[-1:, -last.shape[1] :], subject.exact(last).logits),
            int(inputs.attention_mask.sum()),
        )
        yield Case(
            "hidden states",
            name,
            lambda inputs=inputs: model.rwkv7(**inputs, output_hidden_states=True).hidden_states,
            lambda x, last=last: near(model.head(x[-1][-1, -1]), subject.exact(last).logits[0, -1]),
            int(inputs.attention_mask.sum()),
        )
        embeds = model.get_input_embeddings()(inputs.input_ids)
        for feature, run in {
            "greedy search": lambda f=generate, ids=inputs.input_ids: f(ids),
            "with scores": lambda f=generate, ids=inputs.input_ids: (
                f(ids, output_scores=True, return_dict_in_generate=True).sequences
            ),
            "from embeddings": lambda f=generate, ids=inputs.input_ids, x=embeds: f(ids, inputs_embeds=x),
        }.items():
            check = functools.partial(subject.is_greedy, inputs, new=new)
            yield Case(feature, f"{name}, {new} new", run, check, len(texts) * new)


def search(setup: Setup) -> Iterator[Case]:
    subject = Subject(setup)
    model, short = subject.model, subject.encode([SHORT])

    def has_its_score(text: str, output: Any) -> bool:
        """The last beam's score is the mean log-probability of its new tokens."""
        real = subject.encode([text]).input_ids.shape[1]
        ids = output.sequences[-1:, -real - output.beam_indices.shape[1] :]
        loss = F.cross_entropy(subject.exact(ids[:, :-1]).logits[0, real - 1 :].float(), ids[0, real:])
        return abs(loss + output.sequences_scores[-1]) < TOLERANCE * loss

    for texts, beams, new in (([SHORT], 3, FEW), (subject.ragged[: -(-setup.rows // 7)], 7, setup.new // 2)):
        options = {"num_beams": beams, "max_new_tokens": new, "return_dict_in_generate": True, "output_scores": True}
        run = functools.partial(model.generate, **subject.encode(texts), **options)
        check = functools.partial(has_its_score, texts[-1])
        yield Case(f"{beams} beams", f"{len(texts)} x {new} new", run, check, len(texts) * new)

    def sample() -> Tensor:
        torch.manual_seed(0)
        options = {"do_sample": True, "top_k": 0, "top_p": 0.9, "num_return_sequences": setup.rows}
        return model.generate(**short, max_new_tokens=setup.new, **options)

    yield Case(
        "samples of one prompt",
        f"{setup.rows} x {setup.new} new",
        sample,
        lambda x: len(x.unique(dim=0)) == setup.rows and torch.equal(x, sample()),
        setup.rows * setup.new,
    )


def assisted(setup: Setup) -> Iterator[Case]:
    subject, draft = Subject(setup), rwkv7.load(setup.folder, **setup.placement)[0]
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    inputs, new = subject.encode([SHORT]), setup.new // 2
    run = functools.partial(subject.model.generate, **inputs, assistant_model=draft, max_new_tokens=new)
    yield Case("a copy as the draft", f"1 x {new} new", run, lambda x: subject.is_greedy(inputs, x, new), new)


def pipeline(setup: Setup) -> Iterator[Case]:
    build = functools.partial(transformers.pipeline, model=str(setup.folder), trust_remote_code=True, dtype=setup.dtype)
    generator, classifier = build("text-generation"), build("text-classification")
    subject = Subject(setup, generator.model)
    yield Case("load", "a folder", lambda: build("text-generation").model, setup.holds_weights, rehearse=False)

    def are_scores(texts: list[str], results: list[dict]) -> bool:
        with pytorch_path(classifier.model):
            expected = classifier.model(**subject.encode(texts[-1:])).logits.float().softmax(-1).max()
        return len(results) == len(texts) and near(torch.tensor(results[-1]["score"]), expected.cpu())

    for name, (texts, new) in (subject.batches | {f"{setup.length:,} tokens": ([subject.long], FEW)}).items():
        options = {"max_new_tokens": new, "do_sample": False, "batch_size": len(texts), "return_full_text": False}
        for feature, inputs, expected in (
            ("text", texts, subject.continuations),
            ("chat", list(map(chat, texts)), subject.replies),
        ):
            yield Case(
                feature,
                f"{name}, {new} new",
                lambda x=inputs, o=options: [tidy(result["generated_text"]) for (result,) in generator(x, **o)],
                lambda x, f=expected, texts=texts, new=new: x == f(texts, new),
                len(texts) * new,
            )
    for name, (texts, _) in subject.batches.items():
        run = functools.partial(classifier, texts, batch_size=len(texts))
        yield Case("classification", name, run, functools.partial(are_scores, texts))


def load(setup: Setup) -> Iterator[Case]:
    def is_tuned(model: Rwkv7ForCausalLM) -> bool:
        state = torch.load(setup.state)["blocks.0.att.time_state"]
        return setup.holds_weights(model) and torch.equal(model.rwkv7.blocks[0].att.time_state.cpu().bfloat16(), state)

    for name, source, state, check in (
        ("a folder", setup.folder, None, setup.holds_weights),
        ("a .pth and a tuned state", setup.pth, setup.state, is_tuned),
    ):
        run = functools.partial(rwkv7.load, source, state=state, **setup.placement)
        yield Case("load", name, run, lambda x, check=check: check(x[0]), rehearse=False)


def cache(setup: Setup) -> Iterator[Case]:
    subject, file = Subject(setup), setup.scratch / "cache.safetensors"
    model, ids = subject.model, subject.encode([subject.long]).input_ids
    question, name = subject.encode([" And what then?"]).input_ids, f"{ids.shape[1]:,} tokens"
    whole = torch.cat([ids, question], dim=1)

    def read(*pieces: Tensor) -> Rwkv7Cache:
        state = Rwkv7Cache()
        for piece in pieces:
            model(piece, cache=state, logits_to_keep=1)
        return state

    def rolled_back() -> Rwkv7Cache:
        state = document.copy()
        state.activate_past_recording()
        model(question.repeat(1, 2), cache=state, logits_to_keep=1)
        state.crop(-question.shape[1])
        return state

    def is_answer(output: Tensor) -> bool:
        logits = subject.exact(output[:, -FEW - question.shape[1] : -1], cache=document.copy()).logits[0, -FEW:].float()
        regret = logits.amax(1) - logits.gather(1, output[0, -FEW:, None])[:, 0]
        return regret.max() < 4 * TOLERANCE * logits.std()

    def reloaded(state: Rwkv7Cache) -> Rwkv7Cache:
        state.save(file)
        return Rwkv7Cache.load(file, DEVICE)

    def holds_document(state: Rwkv7Cache) -> bool:
        return all(map(torch.equal, state[-1].tensors(), document.tensors()))

    document, pieces = read(ids), ids.split(ids.shape[1] // 3 + 1, dim=1)
    yield Case(
        "read", f"{name} in 3 pieces", lambda: read(*pieces), lambda x: near(x.hidden, document.hidden), len(ids[0])
    )
    for feature, prompt in (("answer new ids", question), ("answer the whole text", whole)):
        run = lambda prompt=prompt: model.generate(prompt, cache=document.copy(), max_new_tokens=FEW)  # noqa: E731
        yield Case(feature, f"after {name}, {FEW} new", run, is_answer, FEW)
    yield Case("read and roll back", "4 of 8 tokens", rolled_back, lambda x: near(x.hidden, read(whole).hidden))
    for rows in (1, setup.rows):
        many, name = document.expand(rows), f"{rows} x state"
        yield Case("copy", name, many.copy, holds_document)
        yield Case("expand", name, lambda rows=rows: document.expand(rows), holds_document)
        yield Case("stack", name, lambda rows=rows: Rwkv7Cache.stack([document] * rows), holds_document)
        yield Case("save and load", name, lambda many=many: reloaded(many), holds_document, rehearse=False)


def commands(setup: Setup) -> Iterator[Case]:
    """With the model already open. `new_processes` times what starting and loading add."""
    subject = Subject(setup)
    opened, start, stdin = (subject.model, subject.tokenizer), subject.tokenizer.bos_token, setup.scratch / "stdin.txt"

    def command(name: str, text: str, *options: object) -> str:
        stdin.write_text(text, encoding="utf-8")
        with ExitStack() as stack:
            stack.enter_context(mock.patch("sys.stdin", stack.enter_context(stdin.open())))
            stack.enter_context(mock.patch(f"rwkv7.cli.{name}.open_model", return_value=opened))
            output = stack.enter_context(redirect_stdout(io.TextIOWrapper(io.BytesIO(), newline="")))
            assert cli.main([name, *map(str, options)]) == 0
            output.seek(0)
            return output.read()

    def generating(name: str, text: str, new: int, *options: object) -> Callable[[], str]:
        return lambda: command(name, text, "--temperature", 0, "--max-new-tokens", new, *options)

    for name, text, new in (("1 short prompt", SHORT, setup.new), (f"{setup.length:,} tokens", subject.long, FEW)):
        yield Case(
            "generate",
            f"{name}, {new} new",
            generating("generate", text, new),
            lambda x, text=text, new=new: [tidy(x.removeprefix(text))] == subject.continuations([text], new, start),
            new,
        )
    yield Case(
        "generate --prompts",
        f"{setup.rows} ragged prompts, {setup.new} new",
        generating("generate", "\n".join(subject.ragged), setup.new, "--prompts", "-", "--batch-size", setup.rows),
        lambda x: (
            [tidy(json.loads(line)["completion"]) for line in x.split("\n")[:-1]]
            == subject.continuations(subject.ragged, setup.new, start)
        ),
        setup.rows * setup.new,
    )

    def is_conversation(turns: int, output: str) -> bool:
        replies = list(map(tidy, output.split("Assistant:")[1:]))
        return len(replies) == turns and replies[:1] == subject.replies([SHORT], FEW, **CHAT_PENALTIES)

    for turns in (1, setup.rows):
        run, check = generating("chat", f"{SHORT}\n" * turns, FEW), functools.partial(is_conversation, turns)
        yield Case("chat", f"{turns} x {FEW} new", run, check, turns * FEW)

    def is_loss(ids: Tensor, output: str) -> bool:
        loss = subject.model(ids, labels=ids).loss.item()
        return abs(float(output.partition("loss")[2].split()[0]) - loss) < 0.01 * loss

    for text, options in ((SHORT, []), (subject.long, []), (subject.long[: 5 * setup.new], ["--token-by-token"])):
        ids = subject.encode([text], start).input_ids
        run, tokens = functools.partial(command, "score", text, "-", *options), ids.shape[1] - 1
        yield Case(" ".join(["score", *options]), f"{tokens:,} tokens", run, functools.partial(is_loss, ids), tokens)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(setup: Setup, port: int) -> Iterator[None]:
    """Starts a server. Other processes follow it through two files: its log, and one that appears when it ends."""
    log = setup.scratch / f"{port}.log"
    command = [*COMMAND, "serve", *setup.options, "--port", str(port)]
    with log.open("w") as file, ThreadPoolExecutor(1) as pool:
        server = subprocess.Popen(command, stdout=file, stderr=file)
        pool.submit(server.wait).add_done_callback(lambda _: log.with_suffix(".ended").touch())
        try:
            yield
        finally:
            server.terminate()


def wait_for_server(setup: Setup, port: int) -> bool:
    log, deadline = setup.scratch / f"{port}.log", time.monotonic() + TIMEOUT
    while not log.with_suffix(".ended").exists() and time.monotonic() < deadline:
        if "Uvicorn running" in log.read_text():
            return True
        time.sleep(0.1)
    raise RuntimeError(f"the server did not start: {log.read_text()[-2000:]}")


def endpoint(setup: Setup) -> Iterator[Case]:
    from openai import OpenAI

    subject = Subject(setup)
    subject.replies([SHORT], FEW, **CHAT_PENALTIES)  # The server then finds the kernels compiled.
    wait_for_server(setup, setup.port)
    client = OpenAI(base_url=f"http://127.0.0.1:{setup.port}/v1", api_key="unused", timeout=TIMEOUT, max_retries=0)
    greedy = {"model": "rwkv7", "temperature": 0}

    def ask(text: str, new: int, **options: Any) -> Any:
        return client.chat.completions.create(messages=chat(text), max_tokens=new, **greedy, **options)

    def reply(text: str, new: int) -> str:
        return ask(text, new).choices[0].message.content

    def stream(text: str, new: int) -> str:
        return "".join(chunk.choices[0].delta.content or "" for chunk in ask(text, new, stream=True))

    def complete(text: str, new: int) -> str:
        return client.completions.create(prompt=text, max_tokens=new, **greedy).choices[0].text

    def after_leaving(text: str, new: int) -> str:
        with ask(text, 100 * setup.new, stream=True) as abandoned:
            next(chunk for chunk in abandoned if chunk.choices[0].delta.content)
        return reply(text, new)

    def at_once(request: Callable[[str, int], str], texts: list[str], new: int) -> list[str]:
        with ThreadPoolExecutor(len(texts)) as pool:
            return list(pool.map(lambda text: tidy(request(text, new)), texts))

    for feature, name, request, texts, new in (
        ("chat", "1 short prompt", reply, [SHORT], FEW),
        ("chat", "1 short prompt", reply, [SHORT], setup.new),
        ("chat", f"{setup.length:,} tokens", reply, [subject.long], FEW),
        ("chat", f"{len(subject.ragged[:7])} clients at once", reply, subject.ragged[:7], FEW),
        ("streamed chat", "1 short prompt", stream, [SHORT], setup.new),
        ("chat after a client leaves", "1 short prompt", after_leaving, [SHORT], FEW),
        ("completion", "1 short prompt", complete, [SHORT], setup.new),
    ):
        plain = subject.continuations if request is complete else subject.replies
        yield Case(
            feature,
            f"{name}, {new} new",
            functools.partial(at_once, request, texts, new),
            lambda x, f=plain, texts=texts, new=new: x == [f([text], new, **CHAT_PENALTIES)[0] for text in texts],
            len(texts) * new,
        )


def operator(setup: Setup) -> Iterator[Case]:
    """Eager calls, so the host's time counts. The first tokens of two heads are checked against PyTorch in FP32."""
    heads = SHAPES[setup.size][1] // 64

    def results(inputs: list[Tensor], backward: bool, **options: Any) -> list[Tensor]:
        inputs = [x.detach().requires_grad_(backward) for x in inputs]
        with torch.enable_grad():
            y = rwkv7_kernels.rwkv7(*inputs, **options)
            return [y.detach(), *(torch.autograd.grad(y, inputs, inputs[0].detach()) if backward else ())]

    def is_right(inputs: list[Tensor], actual: list[Tensor]) -> bool:
        start = [x[-1:, :77, :2] for x in actual[:2]]  # Later tokens change neither y nor the gradient of r.
        expected = results([x[-1:, :77, :2].float() for x in inputs], len(actual) > 1, backend="torch")
        return all(x.isfinite().all() for x in actual) and max(map(relative_error, start, expected)) < 0.01

    for batch, length, documents in ((1, 1, 0), (3, 77, 0), (5, setup.length // 5, 0), (1, setup.length, 9)):
        r, k, v, decay, rate = torch.randn(5, batch, length, heads, 64, device=DEVICE)
        unit = F.normalize(k, dim=-1)
        inputs = [
            x.to(getattr(torch, setup.dtype)) for x in (r, -decay.sigmoid() / 2, k, v, -unit, unit * rate.sigmoid())
        ]
        cuts = torch.linspace(0, 1, documents + 1, device=DEVICE).sqrt().mul(length).int() if documents else None
        name = f"{batch} x {length:,} x {heads} heads" + f", {documents} documents" * bool(documents)
        for feature, backward in (("forward", False), ("forward and backward", True))[: 1 if documents else length]:
            run = functools.partial(results, inputs, backward, cu_seqlens=cuts)
            yield Case(feature, name, run, functools.partial(is_right, inputs), batch * length)


def new_processes(setup: Setup) -> Iterator[Case]:
    def output(*command: object, stdin: str = "") -> Callable[[], str]:
        options: dict[str, Any] = {"input": stdin, "encoding": "utf-8", "timeout": TIMEOUT}
        return lambda: subprocess.check_output(list(map(str, command)), **options)

    def has(text: str) -> Callable[[str], bool]:
        return lambda printed: text in printed

    def start_server() -> bool:
        stack.enter_context(serving(setup, port := free_port()))
        return wait_for_server(setup, port)

    stack, copy = ExitStack(), setup.scratch / "copy"
    few = *setup.options, "--max-new-tokens", FEW
    yield Case("serve, until it listens", "a folder", start_server, lambda ready: stack.close() or ready)
    yield Case(
        "generate", f"{FEW} new", output(*COMMAND, "generate", SHORT, *few), lambda x: len(x.strip()) > len(SHORT)
    )
    yield Case("chat", f"{FEW} new", output(*COMMAND, "chat", *few, stdin=SHORT), has("Assistant:"))
    yield Case("score", "a sentence", output(*COMMAND, "score", "-", *setup.options, stdin=SHORT), has("perplexity"))
    yield Case(
        "convert",
        "a .pth to a folder",
        output(*COMMAND, "convert", setup.pth, copy),
        lambda _: torch.equal(*(load_file(max(x.glob("*.safetensors"))).popitem()[1] for x in (copy, setup.folder))),
    )
    for name, code in (
        ("transformers' Llama, to compare", "from transformers import LlamaForCausalLM as x"),
        ("rwkv7.load", "from rwkv7 import load as x"),
    ):
        yield Case("import", name, output(sys.executable, "-c", f"{code}; print(x.__name__)"), has(code.split()[3]))
    yield Case("doctor", "", output(*COMMAND, "doctor"), has(DEVICE))
    yield Case("--help", "", output(*COMMAND, "--help"), has("usage"))


INTERFACES = {
    "tokenizer": tokenizer,
    "Auto classes": auto_classes,
    "pipeline": pipeline,
    "rwkv7.load": load,
    "search": search,
    "assisted": assisted,
    "cache": cache,
    "commands": commands,
    "endpoint": endpoint,
    "operator": operator,
}
