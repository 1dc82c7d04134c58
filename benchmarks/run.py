"""Measures speed and memory, against timm with Opacus, and prints Markdown tables. It needs no network.

pip install '.[peer]'
python benchmarks/run.py                                # every part
python benchmarks/run.py private --dtype=bfloat16       # one part
"""

import argparse
import sys
import tempfile

import commands
import steps
from probes import probe
from worker import Case

PARTS = {
    part.__name__: part
    for part in (
        steps.private,
        steps.filtered,
        steps.overhead,
        commands.startup,
        commands.decoding,
        commands.memory,
        commands.sweeps,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--methods", type=lambda text: text.split(","), default="tent,eata,sar,deyo,deyo_come")
    parser.add_argument("--architecture", default="vit_base_patch16_224")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, help="timed turns (default: 3 of one step on a CPU, else 5 of 20 steps)")
    parser.add_argument("--peer_python", default=sys.executable, help="if the peer has an environment of its own")
    parser.add_argument("--peer_microbatch", type=int, help="default: the fastest that a short search finds")
    parser.add_argument("--no_peer", action="store_true", help="time our side alone, as is always done on a TPU")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        backend = probe("write_workload", folder, flags.architecture, flags.batch_size)
        # On a CPU a step takes most of a minute, against which the first one's lazy set-up is small.
        flags.warm_ups, flags.search_batch = (0, 16) if backend == "cpu" else (1, flags.batch_size)
        flags.repeats = flags.repeats or (3 if backend == "cpu" else 5)
        base = Case(folder, "tent", "dp", flags.batch_size, flags.dtype, steps_a_turn=1 if backend == "cpu" else 20)
        flags.one_at_a_time = backend == "tpu"  # only one process can hold a TPU
        flags.no_peer |= backend == "tpu"
        print(f"{flags.architecture}, batch {flags.batch_size}, {flags.dtype}, on {backend}. Times: median (range).")
        for name in flags.parts or PARTS:
            for number, row in enumerate(PARTS[name](flags, base)):
                line = f"| {' | '.join(row)} |"
                print(line if number else f"\n{line}\n|{'---|' * len(row)}", flush=True)


if __name__ == "__main__":
    main()
