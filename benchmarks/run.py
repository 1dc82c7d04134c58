"""Measures speed and memory, against PyTorch, and prints Markdown tables. It needs no network.

pip install '.[peer]'
python benchmarks/run.py                                # every part
python benchmarks/run.py private --dtype=bfloat16       # one part
python benchmarks/run.py --tiny --no_peer               # only to see that every part runs
"""

import argparse
import sys
import tempfile

import commands
import networks
import processes
import steps
from worker import Case

PARTS = {
    part.__name__: part
    for part in (
        networks.networks,
        steps.private,
        steps.filtered,
        steps.overhead,
        steps.kernels,
        steps.serving,
        commands.files,
        commands.startup,
        commands.decoding,
        commands.memory,
        commands.sweeps,
    )
}
_VIT_B16 = "vit_base_patch16_224"
_TINY_MODEL = {"embed_dim": 16, "depth": 1, "num_heads": 2}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--methods",
        type=lambda text: text.split(","),
        default=steps.PEER_METHODS,
        help="of private and filtered; one that the peers lack is timed alone",
    )
    for name, known in (("networks", (*networks.NETWORKS, "vit:bfloat16")), ("peers", networks.PEERS)):
        parser.add_argument(
            f"--{name}",
            type=lambda text: text.split(","),
            default=known,
            help=f"of the part networks: {','.join(known)}",
        )
    parser.add_argument("--architecture", default=_VIT_B16, help="of the other parts; the peers there need a ViT")
    parser.add_argument("--image_size", type=int, help="default: 224, and 112 for the part serving")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--stream_batches", type=int, help="of the part files (default: 5 on a CPU, else 1,000)")
    parser.add_argument("--tiny", action="store_true", help="a toy model and a few images: the figures mean nothing")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, help="timed turns (default: 3 of one step on a CPU, else 5 of 20 steps)")
    parser.add_argument("--peer_python", default=sys.executable, help="if the peers have an environment of their own")
    parser.add_argument("--peer_microbatch", type=int, help="Opacus's (default: the fastest in a short search)")
    parser.add_argument("--compiled_microbatch", type=int, help="the compiled peer's (the same default)")
    parser.add_argument("--no_peer", action="store_true", help="time our side alone, as is always done on a TPU")
    flags = parser.parse_args(words)
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    named = {word.partition(":")[0] for word in flags.networks}
    if unknown := named - set(networks.NETWORKS) or set(flags.peers) - set(networks.PEERS):
        parser.error(f"there is no network or peer {min(unknown)}")
    if flags.tiny:
        vars(flags).update(networks=["vit"], image_size=32, batch_size=4, repeats=1, stream_batches=4)
    flags.is_vit_b16 = flags.architecture == _VIT_B16 and flags.image_size in (None, 224)
    return flags


def main(words: list[str]) -> None:
    flags = parse(words)
    with tempfile.TemporaryDirectory() as folder:
        is_read = not flags.tiny and flags.parts != ["networks"]  # that part writes its own
        model = (flags.architecture, flags.image_size or 224, {}) if is_read else (_VIT_B16, 32, _TINY_MODEL)
        backend = processes.probe("write_workload", folder, *model, flags.batch_size)
        flags.on_cpu = on_cpu = backend == "cpu"
        # On a CPU a step takes most of a minute, against which the first one's lazy set-up is small.
        flags.warm_ups, flags.search_batch = (0, 16) if on_cpu else (1, flags.batch_size)
        flags.repeats = flags.repeats or (3 if on_cpu else 5)
        flags.stream_batches = flags.stream_batches or (5 if on_cpu else 1000)
        flags.matmul_size = 64 if flags.tiny else 2048 if on_cpu else 8192
        base = Case(folder, "tent", "dp", flags.batch_size, flags.dtype, steps_a_turn=1 if on_cpu else 20)
        flags.one_at_a_time = backend == "tpu"  # only one process can hold a TPU
        flags.no_peer |= backend == "tpu"
        name = "a toy model" if flags.tiny else f"{flags.architecture} at {model[1]} pixels"
        if flags.parts != ["networks"]:
            print(
                f"{name}, batch {flags.batch_size}, {flags.dtype}, on {backend}. Times: median (range).",
                file=sys.stderr,
            )
        for name in flags.parts or PARTS:
            for number, row in enumerate(PARTS[name](flags, base)):
                line = f"| {' | '.join(row)} |"
                print(line if number else f"\n{line}\n|{'---|' * len(row)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
