"""TRL's trainers with their default settings, apart from sizes and, where results are compared exactly, precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, error, random_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rwkv7 import Rwkv7Config, device_loop_rwkv7

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
Dataset = pytest.importorskip("datasets").Dataset

SMALL = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 64}
QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
CHATS = [
    [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=False)]
    for turns in (
        ["Hello", "Good day to you."],
        ["Who kissed the frog?", "The princess.", "Why?", "She had promised."],
        ["Count to three, please.", "One, two, three."],
        ["Well?", "No."],
    )
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(ROOT, config=Rwkv7Config())


@pytest.mark.parametrize("assistant_only", [False, True])
@pytest.mark.parametrize(
    "layout", [{}, {"packing": True, "max_length": 40}, {"padding_free": True, "max_length": None}]
)
def test_sft_takes_the_step_of_separate_documents(device, tokenizer, tmp_path, layout, assistant_only):
    model = random_model(device, vocab_size=65536, **SMALL)
    separate, losses = copy.deepcopy(model), []
    for chat in CHATS:
        encoded = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True, return_tensors="pt").to(device)
        ids, spoken = encoded.input_ids[0], encoded.assistant_masks[0, 1:].bool()
        each = F.cross_entropy(separate(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses.append(each[spoken] if assistant_only else each)
    (loss := torch.cat(losses).mean()).backward()

    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "bf16": False}
    settings = trl.SFTConfig(tmp_path, assistant_only_loss=assistant_only, **layout | step | QUIET)
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=Dataset.from_dict({"messages": CHATS}), processing_class=tokenizer
    )
    assert (len(trainer.train_dataset) < len(CHATS)) == ("packing" in layout)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    for (name, after), before in zip(model.named_parameters(), separate.parameters(), strict=True):
        assert error(before - after, before.grad) < 1e-3, name


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_learns_the_preference(device, tokenizer, tmp_path, lora):
    random_model(vocab_size=65536, **SMALL).save_pretrained(tmp_path / "base")
    pairs = [{"prompt": chat[:1], "chosen": chat[1:2], "rejected": CHATS[3][1:]} for chat in CHATS[:3]]
    loading = {"model_init_kwargs": {"trust_remote_code": True}}
    settings = trl.DPOConfig(tmp_path, max_steps=3, learning_rate=1e-2, logging_steps=1, **loading | QUIET)
    trainer = trl.DPOTrainer(
        str(tmp_path / "base"),
        args=settings,
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
    )
    trainer.train()
    first, _, last = trainer.state.log_history[:3]
    assert first["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=0.01)
    assert last["loss"] < first["loss"] - 0.1
    assert last["rewards/accuracies"] == 1


@pytest.mark.parametrize("lora", [False, True])
def test_grpo_rolls_out_on_the_fast_decoder_and_sees_each_update(device, tmp_path, monkeypatch, lora):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    model = random_model(device, backend="triton", num_hidden_layers=1, **SMALL)

    checks, run = [], device_loop_rwkv7.Run
    start = run.start
    monkeypatch.setattr(run, "start", lambda *args: checks.append(None) or start(*args))

    def reward(prompts, completion_ids, **kwargs):
        """Also checks that each token is one of the two that the present weights favour on the PyTorch path."""
        model.config.backend = "torch"
        for prompt, completion in zip(prompts, completion_ids, strict=True):
            ids = torch.tensor([tokenizer(prompt).input_ids + completion], device=device)
            logits = model(ids[:, :-1]).logits[0, -len(completion) :]
            assert (logits.topk(2).indices == ids[0, -len(completion) :, None]).any(1).all()
        model.config.backend = "triton"
        checks[-1] = model(ids[:, :1]).logits.detach()
        return [float(i) for i in range(len(prompts))]

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3, "max_steps": 2}
    trainer = trl.GRPOTrainer(
        model,
        reward,
        trl.GRPOConfig(tmp_path, top_k=2, learning_rate=0.2, **sizes | QUIET),
        Dataset.from_dict({"prompt": ["w5 w6 w7"] * 2}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None,
    )
    trainer.train()
    before, after = checks
    assert error(after, before) > 0.5
