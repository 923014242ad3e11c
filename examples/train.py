"""Trains a small RWKV-7 from scratch on text files. With its defaults, this made the bundled model.

python examples/train.py books/*.txt --held-out another_book.txt --output my-model
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

import rwkv7

HOME = Path(rwkv7.__file__).parent  # has the World tokenizer and its generation settings
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text, one document a file")
    parser.add_argument("--held-out", required=True, type=Path, help="a text to measure the loss on")
    parser.add_argument("--output", required=True, type=Path, help="a new folder for the model")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=6e-3)
    parser.add_argument("--weight-decay", type=float, default=0.3)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} already exists")
    return args


def encode(tokenizer: PreTrainedTokenizerFast, files: list[Path]) -> torch.Tensor:
    documents = tokenizer([file.read_text(encoding="utf-8-sig") for file in files], add_special_tokens=False)
    return torch.tensor([token for ids in documents.input_ids for token in [0, *ids]], device=DEVICE)


def shuffled_batches(ids: torch.Tensor, batch: int, length: int) -> list[torch.Tensor]:
    """One epoch, cut at new places each time. Rows start with id 0, as prompts do."""
    rows = ids.roll(int(torch.randint(length, ()))).unfold(0, length - 1, length - 1)
    return list(torch.nn.functional.pad(rows[torch.randperm(len(rows))], (1, 0)).split(batch))


@torch.no_grad()
def held_out_loss(model: rwkv7.Rwkv7ForCausalLM, ids: torch.Tensor) -> float:
    """Nats a token, reading the text as one sequence."""
    cache, total = rwkv7.Rwkv7Cache(), 0.0
    for inputs, targets in zip(ids[:-1].split(8192), ids[1:].split(8192), strict=True):
        logits = model(inputs[None], cache=cache).logits[0]
        total += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
    return total / (len(ids) - 1)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(HOME, config=rwkv7.Rwkv7Config())
    ids, held_out = encode(tokenizer, args.files), encode(tokenizer, [args.held_out])
    if len(ids) < args.length:
        raise SystemExit(f"The files hold {len(ids)} tokens, fewer than --length")
    config = rwkv7.Rwkv7Config(
        hidden_size=args.width,
        num_hidden_layers=args.layers,
        decay_low_rank_dim=32,
        a_low_rank_dim=32,
        v_low_rank_dim=16,
        gate_low_rank_dim=32,
        tie_word_embeddings=True,
    )
    model = rwkv7.Rwkv7ForCausalLM(config).to(DEVICE).train()
    model.generation_config = GenerationConfig.from_pretrained(HOME)

    batches = [batch for _ in range(args.epochs) for batch in shuffled_batches(ids, args.batch, args.length)]
    groups = rwkv7.optimizer_groups(model, args.learning_rate, args.weight_decay)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-18, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 25, len(batches))
    for step, batch in enumerate(batches):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)

    model.bfloat16().save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"held-out loss {held_out_loss(model.float().eval(), held_out):.3f} over {len(held_out) - 1:,} tokens")


if __name__ == "__main__":
    main()
