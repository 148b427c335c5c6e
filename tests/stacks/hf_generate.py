"""A script that only generates, four tokens at a time. faults.py says how faults are planted."""

import itertools

import faults
import torch

model = faults.tiny_llama().eval()


def answer():
    return model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4, pad_token_id=0)


for step in itertools.count():
    faults.begin_step(step)
    faults.end_step(step, answer().tolist())
