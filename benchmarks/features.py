"""What each way of decoding costs, against plain greedy decoding at the same batch, and the limits on memory.

python benchmarks/features.py --size 1.5B
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from common import DEVICE, SHAPES, hardware, measure, print_header, print_row, relative_error, seconds, synthetic_model
from speed import PROMPT, TOLERANCE, check_greedy, pytorch_path, step_time
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, TextIteratorStreamer, pipeline

import rwkv7
from rwkv7 import Rwkv7Cache, Rwkv7ForCausalLM

HOME = Path(rwkv7.__file__).parent
SAMPLING = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 0.5, "repetition_penalty": 1.1}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5}


def random_ids(batch: int, length: int = PROMPT) -> Tensor:
    return torch.randint(1, 65000, (batch, length), device=DEVICE)


def by_hand(model: Rwkv7ForCausalLM, ids: Tensor, count: int) -> Tensor:
    cache, pieces = Rwkv7Cache(), [ids]
    for _ in range(count):
        pieces.append(model(pieces[-1], past_key_values=cache).logits[:, -1:].argmax(-1))
    return torch.cat(pieces, dim=1)


def ways_to_decode(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(HOME, config=model.config)
    model.generation_config = GenerationConfig.from_pretrained(HOME, eos_token_id=None)
    chat = pipeline("text-generation", model=model, tokenizer=tokenizer)
    print_header("Decoding", "Batch", "ms a step", "Against greedy")
    for batch in args.batches:
        ids = random_ids(batch)
        messages = [[{"role": "user", "content": f"Tell me story {row}."}] for row in range(batch)]

        def generate(ids: Tensor = ids, **options: object) -> Callable[[int], Tensor]:
            return lambda count: model.generate(ids, max_new_tokens=count, **options)

        greedy = {
            "greedy": generate(),
            "stop strings": generate(stop_strings=["The End."], tokenizer=tokenizer),
            "custom logits processor": generate(logits_processor=[lambda ids, scores: scores + 1]),
            "hand-written loop": lambda count, ids=ids: by_hand(model, ids, count),
        }
        if batch == 1:
            greedy["streamer"] = lambda count: generate(streamer=TextIteratorStreamer(tokenizer))(count)
        others = {
            "sampling with penalties": generate(**SAMPLING, **PENALTIES),
            "chat pipeline": lambda n, m=messages: chat(m, max_new_tokens=n, do_sample=False, batch_size=len(m)),
            "4 beams": generate(num_beams=4),
        }
        times = {name: step_time(way, args.steps, args.repeats).p50 for name, way in (greedy | others).items()}
        for name, time in times.items():
            print_row(name, batch, 1e3 * time, f"{time / times['greedy']:.2f}x")
        expected = greedy["greedy"](16)
        check_greedy(model, expected)
        assert all(torch.equal(way(16), expected) for way in greedy.values())


def finished_rows(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    """All but 8 rows start alike, and so end at their first token."""
    ids = random_ids(256)
    ids[:248] = ids[0]
    end = model.generate(ids, max_new_tokens=1)[0, -1].item()
    print_header("Rows", "ms a step")
    for name, options in [("256, all running", {}), ("256, of which 8 still run", {"eos_token_id": end})]:
        output = model.generate(ids, max_new_tokens=8, **options)
        assert output[0, -1] == 0 or not options
        time = step_time(lambda n, o=options: model.generate(ids, max_new_tokens=n, **o), args.steps, args.repeats)
        print_row(name, 1e3 * time.p50)


def short_calls(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    def call_time(batch: int, length: int) -> float:
        ids = random_ids(batch, length)
        cache = Rwkv7Cache()
        model(random_ids(batch), cache=cache)
        with pytorch_path(model):
            expected = model(ids, cache=cache.copy()).logits
        assert relative_error(model(ids, cache=cache).logits, expected) < TOLERANCE
        return measure(lambda: model(ids, cache=cache), 5 * args.repeats).p50

    print_header("Call", "ms", "Against one token in as many rows")
    for batch, length in [(1, 2), (1, 4), (1, 16), (4, 8), (16, 16)]:
        time = call_time(batch, length)
        print_row(f"{batch} x {length}", 1e3 * time, f"{time / call_time(batch * length, 1):.2f}x")


def prompts(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    def prefill_time(ids: Tensor, mask: Tensor | None = None) -> float:
        return 1e3 * measure(lambda: model(ids, mask, use_cache=True, logits_to_keep=1), args.repeats).p50

    ids = random_ids(8, 1024)
    mask = (
        torch.arange(1024, device=DEVICE)
        >= torch.tensor([0, 100, 300, 500, 524, 800, 900, 972], device=DEVICE)[:, None]
    )
    alone = model(ids[-1:, mask[-1]], logits_to_keep=1).logits
    assert relative_error(model(ids, mask, logits_to_keep=1).logits[-1:], alone) < TOLERANCE
    print_header("Prefill", "ms")
    print_row(f"8 x 1024, padded around {int(mask.sum()):,} real tokens", prefill_time(ids, mask))
    print_row("8 x 512", prefill_time(ids[:, :512]))
    for length in (20, 129, 300, 700, 1025, 1500, 3000):
        print_row(f"1 x {length}", prefill_time(random_ids(1, length)))


def memory(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    weights = sum(p.nbytes for p in model.parameters())
    print_header("Prompt tokens, then 8 new", "Seconds", "Peak MB above the weights")
    model.generate(random_ids(1, 2**14), max_new_tokens=8)
    for length in (PROMPT, 2**17, args.longest):
        ids = random_ids(1, length)
        model.train().eval()  # Frees earlier graphs.
        torch.cuda.reset_peak_memory_stats()
        time = seconds(lambda ids=ids: model.generate(ids, max_new_tokens=8))
        print_row(f"{length:,}", time, (torch.cuda.max_memory_allocated() - weights) / 1e6)


def lora(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    if importlib.util.find_spec("peft") is None:
        return
    import peft

    ids = random_ids(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0, 0.01)
    time = step_time(lambda count: adapted.generate(ids, max_new_tokens=count), args.steps, args.repeats).p50
    check_greedy(model, adapted.generate(ids, max_new_tokens=16))
    adapted.unload()
    print_header("Adapter", "ms a step")
    print_row("LoRA of rank 16 on every linear layer, unmerged", 1e3 * time)


def prompt_lookup(model: Rwkv7ForCausalLM, args: argparse.Namespace) -> None:
    """Random weights do not repeat themselves, so the head is rewired to count round in 32s. It runs last."""
    model.rwkv7.blocks[0].ln0.weight.mul_(10)
    model.head.weight.copy_(model.rwkv7.emb.weight.unflatten(0, (-1, 32)).roll(1, 1).flatten(0, 1))
    ids, outputs = torch.arange(64, device=DEVICE)[None] % 32 + 1024, []
    print_header("Repetitive text", "ms a token")
    for name, options in [("greedy", {}), ("prompt lookup, 15 tokens", {"prompt_lookup_num_tokens": 15})]:
        time = step_time(
            lambda n, o=options: outputs.append(model.generate(ids, max_new_tokens=n, **o)),
            args.steps,
            2 + args.repeats,
        )
        assert torch.equal(outputs[-1][0], torch.arange(65 + args.steps, device=DEVICE) % 32 + 1024)
        print_row(name, 1e3 * time.p50)


PARTS = {f.__name__: f for f in (memory, ways_to_decode, finished_rows, short_calls, prompts, lora, prompt_lookup)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="1.5B")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--longest", type=int, default=10**6, help="tokens in the longest prompt")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    print(f"{hardware()}, {arguments.size}, bfloat16")
    with torch.no_grad():
        subject = synthetic_model(arguments.size)
        for part in arguments.parts:
            PARTS[part](subject, arguments)
