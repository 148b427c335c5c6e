"""Writes a tiny random Llama into a folder, for `vllm serve FOLDER --skip-tokenizer-init`. It is always the same."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
config = LlamaConfig(vocab_size=512, num_hidden_layers=2, max_position_embeddings=512, **sizes)
LlamaForCausalLM(config).bfloat16().save_pretrained(sys.argv[1])
