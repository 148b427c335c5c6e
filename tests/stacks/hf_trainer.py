"""Hugging Face's Trainer on a tiny Llama, alone or under torchrun."""

import argparse
import sys
import time

import faults
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--npu", action="store_true")
parser.add_argument("--zero", type=int, help="with DeepSpeed, at this stage")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--every", type=int, default=10**6, help="steps between evaluations, and between checkpoints")
options = parser.parse_args()


class Steps(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        faults.begin_step(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            faults.end_step(state.global_step - 1, logs["loss"], f"norm {logs['grad_norm']} ")


class SlowDisk(Trainer):
    def _save(self, *arguments, **keywords):
        time.sleep(0.3)
        super()._save(*arguments, **keywords)


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randint(0, 256, (count, 16), generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


model = faults.tiny_llama()
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
deepspeed = None
if options.zero:
    __import__("deepspeed")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    sizes = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": options.zero, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    deepspeed = {"zero_optimization": zero, **dict.fromkeys(sizes, "auto")}
arguments = TrainingArguments(
    deepspeed=deepspeed,
    output_dir="checkpoints",
    use_cpu=not options.npu,
    max_steps=100_000,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    gradient_checkpointing=options.recompute,
    optim="adamw_torch" if options.npu else "adamw_torch_fused",
    eval_strategy="steps",
    eval_steps=options.every,
    save_steps=options.every,
    save_total_limit=1,
    logging_steps=1,
    logging_nan_inf_filter=False,
    ddp_find_unused_parameters=False,
    report_to=[],
    disable_tqdm=True,
)
trainer = SlowDisk(model, arguments, train_dataset=Samples(6000), eval_dataset=Samples(600), callbacks=[Steps()])
# It writes a line in pieces, between which the other rank's could come.
trainer.remove_callback(PrinterCallback)
trainer.train()
