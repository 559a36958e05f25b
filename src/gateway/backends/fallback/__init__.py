"""Any other causal LM, and any other adapter: on transformers and PEFT."""
