"""transformers' `Trainer`, and DDP and FSDP2 on two processes. Run as a script, this file is those other processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import error, random_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from rwkv7 import Rwkv7ForCausalLM

SMALL = {"hidden_size": 64, "intermediate_size": 64}
ROWS = [{"input_ids": torch.arange(length) * (length + 4) % 96} for length in (9, 3, 17, 6, 2, 12, 30, 5)]


def collate(rows):
    labels = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def trainer_for(folder, model=None, compute_metrics=None, **settings):
    """Plain SGD, so that an error in a gradient's size shows in the weights."""
    defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.01}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments(folder, max_grad_norm=0, logging_steps=1, **defaults | quiet | settings)
    model = random_model(**SMALL) if model is None else model
    return Trainer(model, arguments, collate, ROWS, ROWS, compute_metrics=compute_metrics)


def progress(model):
    """How far each weight has moved."""
    start = random_model(**SMALL).state_dict()
    return {name: weight.cpu() - start[name] for name, weight in model.state_dict().items()}


def worst_error(actual, expected):
    return torch.tensor([error(actual[name], expected[name]) for name in expected]).max()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    trainer = trainer_for(tmp_path_factory.mktemp("plain"))
    return trainer.train().training_loss, progress(trainer.model)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, 1e-3),
        ({"gradient_checkpointing": True}, 1e-3),
        ({"bf16": True, "use_cpu": not torch.cuda.is_available()}, 0.15),
    ],
)
def test_settings_that_change_no_update(plain, tmp_path, settings, tolerance):
    trainer = trainer_for(tmp_path, **settings)
    assert trainer.train().training_loss == pytest.approx(plain[0], rel=tolerance / 10)
    assert worst_error(progress(trainer.model), plain[1]) < tolerance


@pytest.mark.gpu
def test_fp16_autocast_trains_once_its_loss_scale_has_settled(tmp_path):
    trainer = trainer_for(tmp_path, fp16=True, max_steps=30, optim="adamw_torch", learning_rate=1e-2)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2


def test_evaluation_sees_logits_only(tmp_path):
    trainer = trainer_for(tmp_path, compute_metrics=lambda result: {"vocabulary": result.predictions.shape[-1]})
    expected = random_model(**SMALL)(**collate(ROWS))
    metrics = trainer.evaluate()
    assert metrics["eval_vocabulary"] == 96
    assert metrics["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert error(torch.from_numpy(trainer.predict(ROWS).predictions), expected.logits) < 1e-5


RESUMABLE = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}


def resume(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, trust_remote_code=True)
    trainer_for(checkpoint.parent / "resumed", model, **RESUMABLE).train(resume_from_checkpoint=str(checkpoint))


def test_a_new_process_resumes_from_a_checkpoint(tmp_path):
    trainer = trainer_for(tmp_path, **RESUMABLE)
    trainer.train()
    subprocess.run([sys.executable, __file__, "resume", tmp_path / "checkpoint-2"], check=True)
    resumed = Rwkv7ForCausalLM.from_pretrained(tmp_path / "resumed" / "checkpoint-4")
    assert worst_error(progress(resumed), progress(trainer.model)) < 1e-4


def train_in_parallel(folder):
    """Trains on half of `ROWS` with each engine. The first process saves the loss, the gradients and the model."""
    from torch import distributed
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    trainer = trainer_for(folder, per_device_train_batch_size=2, use_cpu=True, ddp_backend="gloo")
    assert trainer.args.world_size == 2
    loss, rank = trainer.train().training_loss, distributed.get_rank()
    trainer.save_model(folder / "ddp")

    model, mesh = random_model(**SMALL).train(), init_device_mesh("cpu", (2,))
    model.config.backend = "auto" if torch.cuda.is_available() else "triton"
    for module in (*model.rwkv7.blocks, model):
        fully_shard(module, mesh=mesh)
    per_process = sum(len(row["input_ids"]) - 1 for row in ROWS) / 2
    share = model(**collate(ROWS[rank::2]), num_items_in_batch=per_process).loss
    share.backward()
    distributed.all_reduce(total := share.detach() / 2)
    gradients = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    torch.optim.SGD(model.parameters(), lr=1).step()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        model.config.backend = "auto"
        model.save_pretrained(folder / "fsdp", state_dict=weights)
        torch.save((loss, total, gradients), folder / "results.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_processes_train_as_one(plain, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", __file__, "train_in_parallel", tmp_path], check=True, timeout=300)
    ddp_loss, fsdp_loss, fsdp_gradients = torch.load(tmp_path / "results.pt")
    assert ddp_loss == pytest.approx(plain[0], rel=1e-5)
    assert worst_error(progress(Rwkv7ForCausalLM.from_pretrained(tmp_path / "ddp")), plain[1]) < 1e-3

    model = random_model(**SMALL).train()
    loss = model(**collate(ROWS)).loss
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert error(fsdp_loss, loss) < 1e-5
    assert worst_error(fsdp_gradients, gradients) < 1e-4
    saved = Rwkv7ForCausalLM.from_pretrained(tmp_path / "fsdp")
    assert worst_error(progress(saved), {name: -gradient for name, gradient in gradients.items()}) < 1e-3


if __name__ == "__main__":
    {"resume": resume, "train_in_parallel": train_in_parallel}[sys.argv[1]](Path(sys.argv[2]))
