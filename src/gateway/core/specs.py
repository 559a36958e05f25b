"""What an engine is to load."""

from typing import Literal

from msgspec import Struct

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Quantize = Literal["nf4", "fp4"]
Backend = Literal["auto", "transformers"]
KernelChoice = Literal["auto", "triton", "avx512_bf16", "avx512", "avx2", "reference"]


class BaseSpec(Struct, frozen=True, kw_only=True):
    """Models with equal specs share one engine."""

    path: str  # a local folder
    device: str = "auto"
    dtype: Dtype = "auto"
    quantize: Quantize | None = None
    double_quant: bool = True
    backend: Backend = "auto"
    trust_remote_code: bool = False


class AdapterSpec(Struct, frozen=True):
    path: str
    digest: str  # of its config and weights


class Hardware(Struct, frozen=True, kw_only=True):
    threads: int | None = None  # None: the cores that this process may use
    kernels: KernelChoice = "auto"
    graphs: bool = True


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What an engine has loaded."""

    backend: str  # "merged", "phi" or "transformers"
    why_fallback: str | None = None
    architecture: str
    kernels: str
    device: str
    dtype: str
    quantization: str | None
    vocab_size: int
    context_length: int
    adapters: dict[str, str] = {}  # a short description, by digest
