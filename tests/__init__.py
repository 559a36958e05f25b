import os

# Two test processes share the cores, which idle OpenMP threads would spend spinning.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

import torch

# Before anything imports Triton, which decides then whether it compiles or interprets.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
