"""Profiles one training step of small transformers models on the CPU. It writes `NAME.json` for each that is named."""

import sys
from importlib import import_module

import torch

VOCABULARY = 64
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def profile(architecture: str) -> None:
    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(architecture, vocab_size=VOCABULARY, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens = torch.randint(VOCABULARY, (2, 8))
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    profiler.export_chrome_trace(f"{architecture}.json")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        profile(name)
