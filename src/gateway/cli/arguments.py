"""The command line. Every flag can also be set by a GATEWAY_* variable."""

import argparse
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from gateway.config.settings import DEFAULT_MODEL, Settings, check_device
from gateway.core.errors import LoadError
from gateway.core.specs import Dtype, Hardware, KernelChoice, Quantize

_SWITCH_VALUES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _number(kind: Callable[[str], float], least: float, most: float, description: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {description}, not {text!r}")

    return parse


def _one_of(choices: Sequence[str]) -> dict[str, Any]:
    """Unlike argparse's `choices`, this checks a value from the environment too."""

    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, not {text!r}")
        return text

    return {"type": parse, "metavar": "|".join(choices)}


def _flag(parser: argparse.ArgumentParser, name: str, text: str, default: Any = None, **options: Any) -> None:
    variable = "GATEWAY_" + name.upper().replace("-", "_")
    value: Any = os.environ.get(variable, "").strip()
    if default is False:
        if value and value.lower() not in _SWITCH_VALUES:
            raise LoadError(f"{variable} must be 1 or 0, not {value!r}.")
        value, options = _SWITCH_VALUES.get(value.lower()), {"action": "store_true"}
    elif value and "type" in options:
        try:
            options["type"](value)
        except argparse.ArgumentTypeError as error:
            raise LoadError(f"{variable} {error}.") from None
    shown = f"{default}; " if default else ""
    parser.add_argument(f"--{name}", default=value or default, help=f"{text} ({shown}{variable})", **options)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    whole = _number(int, 2, 2**31, "a whole number above 1")
    fraction = _number(float, 1e-9, 1, "above 0 and at most 1")
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help=f"a hub id, a checkpoint or PEFT folder, or a manifest; with none, ./adapters or else {DEFAULT_MODEL}",
    )
    _flag(
        parser, "adapters", "a directory of manifests and PEFT folders, watched for changes", type=Path, metavar="DIR"
    )
    _flag(parser, "device", "where the models run", "auto", metavar="auto|cpu|cuda[:N]")
    _flag(parser, "dtype", "auto keeps the weights as stored", "auto", **_one_of(get_args(Dtype)))
    _flag(parser, "quantize", "4-bit weights; nf4 is QLoRA's", **_one_of(get_args(Quantize)))
    _flag(parser, "context-length", "a lower limit than the model's own", type=whole, metavar="TOKENS")
    _flag(parser, "trust-remote-code", "let a model run the Python code that it brings", False)
    _flag(parser, "memory-fraction", "the KV caches' share of the free memory", type=fraction, metavar="SHARE")
    gigabytes = _number(float, 1e-6, 1e6, "a number of gigabytes, such as 2 or 0.5")
    _flag(parser, "adapter-memory", "each engine's pool of adapters; by default, up to 4", type=gigabytes, metavar="GB")
    slots = _number(int, 1, 1024, "from 1 to 1024")
    _flag(parser, "adapter-slots", "how many that pool may hold", Hardware().adapter_slots, type=slots, metavar="N")
    _flag(parser, "threads", "for each engine", type=_number(int, 1, 1024, "from 1 to 1024"), metavar="N")
    _flag(
        parser,
        "kernels",
        "force the reference, or one level of the CPU kernels",
        "auto",
        **_one_of(get_args(KernelChoice)),
    )
    _flag(parser, "no-graphs", "on a GPU, run without CUDA graphs", False)
    _flag(parser, "no-speculation", "never guess tokens ahead from the prompt", False)
    bases = _number(int, 1, 2**31, "a whole number above 0")
    _flag(parser, "max-loaded", "bases in memory at once; the others load on demand", type=bases, metavar="N")
    seconds = {"type": _number(float, 1e-3, 1e9, "a number of seconds above 0"), "metavar": "SECONDS"}
    _flag(parser, "idle-unload", "unload a base that has had no request for so long", **seconds)
    _flag(
        parser, "step-timeout", "restart a busy engine that is silent for so long", Settings().step_timeout, **seconds
    )
    _flag(parser, "verbose", "log details and tracebacks", False)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gateway", description="An OpenAI-compatible server for your own fine-tunes.")
    parser.add_argument("--version", action="version", version=version("finetune-gateway"))
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser("serve", help="serve models", allow_abbrev=False)
    _add_model_flags(serve)
    _flag(serve, "host", "the address to listen on", "127.0.0.1")
    _flag(serve, "port", "0 takes a free one", 8000, type=_number(int, 0, 65535, "from 0 to 65535"))
    _flag(serve, "no-auth", "listen beyond loopback without GATEWAY_API_KEY", False)
    _flag(
        serve,
        "state",
        "where responses are stored; by default, gateway in $XDG_STATE_HOME or ~/.local/state",
        type=Path,
        metavar="DIR",
    )
    days = _number(float, 1e-6, 36500, "a number of days above 0, and at most 36500")
    _flag(serve, "retention-days", "how long a stored response is kept", 30, type=days, metavar="DAYS")

    check = commands.add_parser("check", help="load models, and say how they would be served", allow_abbrev=False)
    _add_model_flags(check)
    _flag(check, "verify", "compare the logprobs with those of transformers and PEFT", False)

    if not argv or argv[0] not in commands.choices:
        return parser.parse_args(argv)
    # Only this way may models stand on both sides of a flag.
    return commands.choices[argv[0]].parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))


def settings_from(arguments: argparse.Namespace) -> Settings:
    return Settings(
        models=arguments.models,
        adapters=arguments.adapters,
        hardware=Hardware(
            threads=arguments.threads,
            kernels=arguments.kernels,
            graphs=not arguments.no_graphs,
            speculation=not arguments.no_speculation,
            adapter_slots=arguments.adapter_slots,
        ),
        adapter_bytes=arguments.adapter_memory and int(arguments.adapter_memory * 1e9),
        memory_fraction=arguments.memory_fraction,
        idle_unload=arguments.idle_unload,
        max_loaded=arguments.max_loaded,
        step_timeout=arguments.step_timeout,
        device=check_device(arguments.device),
        dtype=arguments.dtype,
        quantize=arguments.quantize,
        context_length=arguments.context_length,
        trust_remote_code=arguments.trust_remote_code,
    )
