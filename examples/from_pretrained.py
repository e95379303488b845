"""Loads a transformers model through tensorlift. This also needs accelerate."""

import torch
import transformers

import tensorlift

device = "cuda" if torch.cuda.is_available() else "cpu"

# A small model stands in for one from the Hub.
config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2
)
original = transformers.LlamaForCausalLM(config)
original.save_pretrained("tiny-llama/")

tensorlift.enable()  # The only line that your own program needs.
model = transformers.AutoModelForCausalLM.from_pretrained("tiny-llama/", device_map=device)

assert torch.equal(model.lm_head.weight.cpu(), original.lm_head.weight)
print(f"Loaded {model.num_parameters():,} parameters onto {model.device}")
