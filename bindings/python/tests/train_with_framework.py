"""Trains a tiny model as each framework's users would, on whatever backend the framework picks for the CPU.

usage: torchrun --nproc-per-node 2 train_with_framework.py FRAMEWORK FOLDER
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(sys.argv[2])
WORDS = torch.randint(32, [32, 8], generator=torch.Generator().manual_seed(0))


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def descend(model, optimizer, batches, backward=torch.Tensor.backward):
    for words in batches:
        loss = model(words, labels=words).loss
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()
        yield loss.item()


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), language_model()
    parts = model, torch.optim.SGD(model.parameters(), lr=0.5), torch.utils.data.DataLoader(WORDS, 4)
    return list(descend(*accelerator.prepare(*parts), accelerator.backward))


def with_trainer():
    from transformers import Trainer, TrainingArguments

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    steps = {"per_device_train_batch_size": 4, "max_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
    arguments = TrainingArguments(FOLDER, use_cpu=True, ddp_backend="gloo", **steps, **quiet)
    trainer = Trainer(language_model(), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in WORDS])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_tp_plan():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(FOLDER / "model", tp_plan="auto").train()
    return list(descend(model, torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), WORDS.split(8)))


def with_lightning():
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model()

        def training_step(self, words):
            loss = self.model(words, labels=words).loss
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(WORDS, 4))
    return losses


if sys.argv[1] == "save":
    language_model().save_pretrained(FOLDER / "model")
else:
    losses = globals()[f"with_{sys.argv[1]}"]()
    groups = dist.distributed_c10d._world.pg_map
    backends = [group._get_backend(torch.device("cpu")) for group in groups]
    calls = sum(group._get_sequence_number_for_group() for group in groups)
    report = {"losses": losses, "backends": sorted({backend.name() for backend in backends}), "calls": calls}
    (FOLDER / f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
