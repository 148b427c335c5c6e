"""Generates with transformers for ever: 12 sampled tokens for each of two prompts of 5. Each call prints a step line."""

import itertools
import sys

import faults
import torch

model = faults.tiny_llama().eval()
if "--lora" in sys.argv:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])).eval()

for call in itertools.count():
    prompts = torch.randint(3, 256, (2, 5))
    tokens = model.generate(input_ids=prompts, do_sample=True, min_new_tokens=12, max_new_tokens=12, pad_token_id=0)
    faults.end_step(call, tokens.flatten().tolist())
