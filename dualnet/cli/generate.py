"""`dualnet generate`: the text goes to the standard output as it comes, and the speed to the standard error."""

from __future__ import annotations

import argparse
import io
import re
import sys
import time
from collections.abc import Iterator

from dualnet.cli import common
from dualnet.errors import InputError
from dualnet.generation import Generator
from dualnet.generation.folder import Folder
from dualnet.generation.text import Text
from dualnet.support.text import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not command the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FOLDER", help="a decoder's folder, or its ONNX file in there")
    parser.add_argument("prompt")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a message, through the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message for --chat")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="256 by default")
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--seed", dest="sampling_seed", type=int, metavar="N")
    common.add_option_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.system is not None and not arguments.chat:
        raise InputError("--system goes with --chat")
    roles = {"system": arguments.system, "user": arguments.prompt}
    messages = [{"role": role, "content": content} for role, content in roles.items() if content is not None]
    folder, stamps = Folder(arguments.model), list[float]()
    text = Text(folder)
    prompt = text.encode(messages if arguments.chat else arguments.prompt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    def timed(tokens: Iterator[int]) -> Iterator[int]:
        stamps.append(time.perf_counter())
        for token in tokens:
            stamps.append(time.perf_counter())
            if token not in folder.end_tokens:
                yield token

    with Generator(arguments.model, **common.network_options(arguments)) as generator:
        sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.sampling_seed
        for piece in text.decode(prompt, timed(generator.stream(prompt, arguments.max_new_tokens, None, *sampling))):
            print(_CONTROLS.sub(lambda control: printable(control[0]), piece), end="", flush=True)
        print()
        print(_speed(len(prompt), stamps), f"on {printable(generator.network.device.name)}", file=sys.stderr)
    return 0


def _speed(prompt_length: int, stamps: list[float]) -> str:
    """The second token waits for its plan to be built, so the rate is taken from there on if there are more."""
    count = len(stamps) - 1
    if count < 1:
        return "Wrote no tokens"
    timed = stamps[min(count - 1, 2) :]
    rate = (len(timed) - 1) / (timed[-1] - timed[0])
    return f"Read {prompt_length} tokens in {stamps[1] - stamps[0]:.2f} s, and wrote {count} at {rate:.1f} tokens/s"
