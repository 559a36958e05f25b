"""A PEFT LoRA folder to an `Adapter` for our decoder, unmerged."""
