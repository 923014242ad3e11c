"""Trains one fresh model on the same text three ways, and checks and plots that the losses agree.

python benchmarks/loss_curve.py books/*.txt --plot docs/loss_curve.png
"""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from common import DEVICE, hardware, print_header, print_row
from torch import Tensor
from transformers import AutoTokenizer, get_cosine_schedule_with_warmup

import rwkv7

RUNS = {  # The first is the one that the others must follow.
    "PyTorch, fp32": ("torch", torch.float32),
    "Triton, fp32": ("triton", torch.float32),
    "Triton, bf16 autocast": ("triton", torch.bfloat16),
}
BATCH, LENGTH = 16, 256
TOLERANCE = 0.02  # nats, on average over the steps


def train(model: rwkv7.Rwkv7ForCausalLM, batches: Tensor, backend: str, dtype: torch.dtype) -> Tensor:
    """Each step's loss. No text is seen twice, so it is a held-out loss too."""
    model.config.backend = backend
    optimizer = torch.optim.AdamW(rwkv7.optimizer_groups(model, 1e-3, 0.1), betas=(0.9, 0.99), eps=1e-18, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    losses = []
    for batch in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plot(curves: dict[str, Tensor], file: Path) -> None:
    figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=[2, 1], figsize=(7, 4.5), layout="constrained")
    baseline = next(iter(curves.values()))
    for (name, curve), width in zip(curves.items(), (3, 1.6, 0.7), strict=True):
        top.plot(curve, label=name, linewidth=width)
        bottom.plot(curve - baseline, linewidth=0.9)
    top.set(ylabel="loss (nats a token)", title=f"Training from scratch on {hardware()}")
    top.legend()
    bottom.set(xlabel=f"step ({BATCH} x {LENGTH} tokens)", ylabel="minus PyTorch's")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text")
    parser.add_argument("--plot", required=True, type=Path)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    config = rwkv7.Rwkv7Config(hidden_size=256, num_hidden_layers=4)
    tokenizer = AutoTokenizer.from_pretrained(Path(rwkv7.__file__).parent, config=config)
    documents = tokenizer([file.read_text(encoding="utf-8-sig") for file in args.files]).input_ids
    rows = torch.tensor([token for ids in documents for token in ids]).unfold(0, LENGTH, LENGTH)
    if len(rows) < args.steps * BATCH:
        parser.error(f"the files hold enough text for {len(rows) // BATCH} steps")
    torch.manual_seed(0)
    batches = rows[torch.randperm(len(rows))[: args.steps * BATCH]].view(-1, BATCH, LENGTH).to(DEVICE)
    with torch.device(DEVICE):
        model = rwkv7.Rwkv7ForCausalLM(config).train()

    curves = {name: train(copy.deepcopy(model), batches, *run) for name, run in RUNS.items()}
    plot(curves, args.plot)
    gaps = [(curve - next(iter(curves.values()))).abs() for curve in curves.values()]
    print_header("Path", "Loss, last 20 steps", "Mean difference", "Largest difference")
    for (name, curve), gap in zip(curves.items(), gaps, strict=True):
        print_row(name, f"{curve[-20:].mean():.4f}", gap.mean().item(), gap.max().item())
    assert all(gap.mean() < TOLERANCE for gap in gaps)


if __name__ == "__main__":
    main()
