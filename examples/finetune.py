"""Fine-tunes a checkpoint on text files, with LoRA or by tuning its initial state, and shows a sample.

python examples/finetune.py path/to/model book.txt --method lora --output my-adapter
python examples/finetune.py path/to/model book.txt --method state --output my-state.pth
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import Trainer, TrainingArguments

import rwkv7

LEARNING_RATES = {"lora": 1e-3, "state": 1e-2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint in any layout: a file, a folder or a Hub repository")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text")
    parser.add_argument("--method", choices=LEARNING_RATES, default="lora")
    parser.add_argument("--output", required=True, type=Path, help="a new folder for LoRA, or a new .pth for a state")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} already exists")

    gpu = torch.cuda.is_available()
    fast = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    model, tokenizer = rwkv7.load(args.model, dtype=torch.bfloat16 if fast else torch.float32)
    if args.method == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    else:
        rwkv7.tune_state(model)

    text = "\n\n".join(file.read_text(encoding="utf-8-sig") for file in args.files)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(ids) < args.length:
        parser.error(f"the files hold {len(ids)} tokens, fewer than --length")
    rows = [[0, *row] for row in torch.tensor(ids).unfold(0, args.length, args.length).tolist()]  # id 0 starts a text

    with TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            learning_rate=LEARNING_RATES[args.method],
            logging_steps=10,
            save_strategy="no",
            bf16=fast,
            fp16=gpu and not fast,
            use_cpu=not gpu,
        )
        Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()

    if args.method == "lora":
        model.save_pretrained(args.output)
    else:
        rwkv7.save_state(model, args.output)
    prompt = torch.tensor([rows[0][:8]], device=model.device)
    print(tokenizer.decode(model.eval().generate(prompt, max_new_tokens=40)[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
