import os

import torch

# Before anything imports Triton, which decides then whether it compiles or interprets.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
