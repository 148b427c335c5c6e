"""A tiny Llama under Hugging Face's Trainer, with the step lines and the baseline of step_log.py.

tests/stacks must be on PYTHONPATH.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
from step_log import StepLog

faults: Any = importlib.import_module("faults")
transformers: Any = importlib.import_module("transformers")

TOKENS = 16
VOCABULARY = 256


class Steps(transformers.TrainerCallback):  # type: ignore[misc]
    log: StepLog | None = None

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        self.log = self.log or StepLog()
        self.log.end_step()
        control.should_training_stop = self.log.stop.is_set()


def main() -> None:
    rows = torch.randint(0, VOCABULARY, (20_000, TOKENS))
    arguments = transformers.TrainingArguments(
        output_dir="checkpoints",
        max_steps=1_000_000,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        save_strategy="no",
        logging_strategy="no",
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(faults.tiny_llama(), arguments, train_dataset=samples, callbacks=[Steps()]).train()


if __name__ == "__main__":
    main()
