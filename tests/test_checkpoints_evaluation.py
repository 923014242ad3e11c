"""Stock lm-eval on a converted folder, with the model arguments that docs/commands.md gives."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from checkpoint_fixtures import world_checkpoint
from helpers import ROOT
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import rwkv7

SHORT = ["Once", "The king had three daughters, and", "你好,", "In the forest there lived a"]
LONG = "a b c " * 700
TASKS = {
    "loglikelihood": ([*SHORT, LONG.strip()], {"doc_to_text": "text", "doc_to_target": "{{' fox'}}"}),
    "loglikelihood_rolling": ([*SHORT, LONG], {"doc_to_text": "", "doc_to_target": "text"}),
    "generate_until": (
        SHORT,
        {"doc_to_text": "text", "doc_to_target": "text", "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 4}},
    ),
}


def task(folder, kind):
    texts, settings = TASKS[kind]
    (folder / f"{kind}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    data = {"data_files": {"test": str(folder / f"{kind}.jsonl")}, "cache_dir": str(folder / "cache")}
    return {
        "task": kind,
        "output_type": kind,
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
    } | settings


@torch.no_grad()
def test_every_kind_of_task_sees_id_0_and_the_whole_text(tmp_path):
    rwkv7.convert(world_checkpoint(tmp_path), tmp_path / "model")
    model, tokenizer = rwkv7.load(tmp_path / "model")

    def log_probabilities(text):
        ids = torch.tensor([0, *tokenizer.encode(text)])
        return -F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")

    def continuation(text):
        return tokenizer.decode(model.generate(torch.tensor([[0, *tokenizer.encode(text)]]), max_new_tokens=4)[0, -4:])

    last = [log_probabilities(f"{text} fox")[-1].item() for text in TASKS["loglikelihood"][0]]
    whole = [log_probabilities(text).sum().item() for text in TASKS["loglikelihood_rolling"][0]]
    manual = (ROOT / "docs" / "commands.md").read_text()
    options, first = re.search(
        r"--model_args pretrained=[^,]+(\S+).*?--system_instruction '(.+?)'", manual, re.S
    ).groups()
    for batch_size, limit in ((1, None), (8, len(SHORT))):  # Padding a batch to the long text would be slow.
        samples = simple_evaluate(
            model="hf",
            model_args=f"pretrained={tmp_path / 'model'}{options}",
            system_instruction=first,
            tasks=[task(tmp_path, kind) for kind in TASKS],
            task_manager=TaskManager(include_defaults=False),
            batch_size=batch_size,
            limit=limit,
            device="cpu",
            bootstrap_iters=0,
        )["samples"]
        answers = {kind: [sample["filtered_resps"][0] for sample in samples[kind]] for kind in TASKS}
        assert [value for value, _ in answers["loglikelihood"]] == pytest.approx(last[:limit], rel=1e-5)
        assert answers["loglikelihood_rolling"] == pytest.approx(whole[:limit], rel=1e-5)
        assert answers["generate_until"] == [continuation(text) for text in SHORT]
