"""Runs one protocol and prints its result as a line of JSON."""

import argparse
import dataclasses
import json
import time
import tomllib

from bench.protocols import drawing, generative, labelled, privacy, recognition
from bench.protocols.common import Trial
from fastlife.speed.timing import hardware

PROTOCOLS = {
    function.__name__.replace("_", "-"): function
    for module in (drawing, generative, labelled, privacy, recognition)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
}


def main(arguments: list[str] | None = None) -> None:
    listing = "\n".join(f"{name:24}{function.__doc__}" for name, function in PROTOCOLS.items())
    parser = argparse.ArgumentParser(epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("protocol", choices=PROTOCOLS)
    parser.add_argument("--method")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="updates a task")
    parser.add_argument("--minutes", type=float, help="of training a task, for the protocols that draw photographs")
    parser.add_argument("--photos", type=int, help="in each of the two sets, for the protocols of privacy")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--validate", action="store_true", help="test on held-out training images; use it to tune")
    parser.add_argument("--brief", action="store_true", help="the quick form of the protocol")
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="settings, as in TOML")
    options = vars(parser.parse_args(arguments))
    name, settings = options.pop("protocol"), tomllib.loads("\n".join(options.pop("set")))
    trial, start = Trial(settings=settings, **options), time.perf_counter()
    asked = dataclasses.asdict(trial)
    result = PROTOCOLS[name](trial)
    line = {
        "protocol": name,
        **asked,
        "hardware": hardware(trial.device),
        "seconds": time.perf_counter() - start,
        **result,
    }
    print(json.dumps(json.loads(json.dumps(line), parse_float=lambda text: float(f"{float(text):.5g}"))), flush=True)


if __name__ == "__main__":
    main()
