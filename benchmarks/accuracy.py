"""What `auto` gains over the source model, with nothing set but ε and perhaps a rough `class_mix`.

    python benchmarks/accuracy.py cifar safety --cifar=/data/CIFAR-10-images --cache=runs/accuracy

The cache keeps the prepared images, the own models and every finished run, so the command carries on where it stopped.
Runs on the same images share the source model's features. Training the own models needs the `peer` extra.
"""

import argparse
import json
import math
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from accuracy_data import STYLISED, Cache, Images, blood_cells, class_folders, corrupted, corrupted_photos, skewed

from dptta_jax import Adapter
from dptta_jax.cli.process import set_up_process
from dptta_jax.config.files import read_config
from dptta_jax.data.loader import load_batches
from dptta_jax.data.sources.demo_corruptions import DEMO_CORRUPTIONS
from dptta_jax.engine.state import SOURCE, Overlay
from dptta_jax.running.batches import read_batches
from dptta_jax.running.phased import PhasedDriver
from dptta_jax.running.plan import Planner
from dptta_jax.running.waves import Compiler
from dptta_jax.screen import aligned

CORRUPTIONS = "gaussian_noise,defocus_blur,snow,fog,contrast,jpeg_compression"
HOSTILE = ("no shift", "one class at 70 %", "one class", "a rare class at 3 %", "30 images", "black frames")
_ROUGH = 1.5  # each stated share is wrong by up to this factor
_DAYS, _A_DAY = 40, 16
_OF_THE_DEMO = {"model": "demo", "public_data": "demo:public"}


class Case(NamedTuple):
    row: str  # of the table
    stream: str
    fields: dict[str, Any]
    mixes: tuple[str, ...] = ("unknown", "rough")
    daily: bool = False


def pacs(flags: Any, cache: Cache) -> Iterator[Case]:
    """The set that the recipe was chosen on."""
    for kind, size, epochs in (("resnet18", 96, 2), ("dinov2", 98, 20)):
        model = cache.model(kind, f"photo{size}", epochs, class_folders, flags.pacs / "photo", size, 1670)
        for style in ("art_painting", "cartoon", "sketch"):
            source = cache.images(f"{style}{size}", class_folders, flags.pacs / style, size, 1000)
            yield Case(f"PACS, {kind}", style, {"model": model, "data.source": source, "image_size": size})


def cifar(flags: Any, cache: Cache) -> Iterator[Case]:
    model, clean = _cifar(flags, cache)
    for name in flags.corruptions:
        source = cache.images(f"cifar-{name}", corrupted, clean.at(slice(1000)), name, 2)
        yield Case("CIFAR-10, small ResNet", name, {"model": model, "data.source": source})


def cells(flags: Any, cache: Cache) -> Iterator[Case]:
    for kind, size, epochs in (("resnet18", 64, 10), ("dinov2", 98, 40)):
        for site, other in ((1, 2), (2, 1)):
            model = cache.model(kind, f"cells{site}-{size}", epochs, blood_cells, flags.cells, site, size)
            source = cache.images(f"cells{other}-{size}", blood_cells, flags.cells, other, size)
            yield Case(
                f"Blood cells, {kind}", f"site {other}", {"model": model, "data.source": source, "image_size": size}
            )


def demo(flags: Any, cache: Cache) -> Iterator[Case]:
    for name in DEMO_CORRUPTIONS:
        yield Case("The demo's ViT", name, {"data.corruptions": name, "data.limit": 1000})


def stylised(flags: Any, cache: Cache) -> Iterator[Case]:
    folder = flags.stylised / "style-transfer-preprocessed-512"
    source = cache.images("stylised", class_folders, folder, 224, 1000, STYLISED)
    fields = {"model": flags.model, "data.source": source, "data.classes": list(STYLISED.values())}
    yield Case(f"Stylised, {flags.model}", "stylised", fields | {"data.preprocess": "native"})


def imagenet(flags: Any, cache: Cache) -> Iterator[Case]:
    row = flags.model + f" at {flags.image_size}" * bool(flags.image_size) + f", {flags.images} of {flags.photos.name}"
    for name in flags.corruptions:
        source = cache.images(f"{flags.photos.name}-{name}", corrupted_photos, flags.photos, name)
        fields = {"model": flags.model, "data.source": source, "data.limit": flags.images, "dtype": flags.dtype}
        sized = {"image_size": flags.image_size} if flags.image_size else {"data.preprocess": "native"}
        yield Case(row, name, fields | sized, ("unknown",))


def safety(flags: Any, cache: Cache) -> Iterator[Case]:
    """With no shift, for a model with BatchNorm and for one without. Each seed has other classes."""
    for model, pool, fields in _safety_pools(flags, cache):
        for seed in range(flags.seeds):
            for kind in HOSTILE:
                source = cache.images(f"{model}-{kind}-{seed}", skewed, pool, kind, seed)
                yield Case(kind, f"{model} {seed}", fields | {"data.source": source} | _two_classes(kind, seed))


def daily(flags: Any, cache: Cache) -> Iterator[Case]:
    for model, pool, fields in _safety_pools(flags, cache):
        source = cache.images(f"{model}-no shift-0", skewed, pool, "no shift", 0)
        yield Case("daily restores", model, fields | {"data.source": source}, ("unknown",), daily=True)


def skew(flags: Any, cache: Cache) -> Iterator[Case]:
    """A shift and a skewed stream together, which no check without labels can tell from a collapse.

    Ten seeds for each corruption make every class the common one under every corruption.
    """
    (model, clean), count = _cifar(flags, cache), len(flags.corruptions)
    for seed in range(flags.seeds):
        name = flags.corruptions[(seed + seed // math.lcm(count, len(clean.names))) % count]
        for kind in HOSTILE[1:4]:
            source = cache.images(f"cifar-{name}-{kind}-{seed}", corrupted, skewed(clean, kind, seed), name, 2)
            fields = {"model": model, "data.source": source} | _two_classes(kind, seed)
            yield Case(f"shifted, {kind}", f"{name} {seed}", fields)


def demo_skew(flags: Any, cache: Cache) -> Iterator[Case]:
    """The same for a model without BatchNorm."""
    for number, name in enumerate(DEMO_CORRUPTIONS):
        pool = cache.read(f"fashion-{name}", _fashion, name)
        for seed in range(number * flags.seeds, (number + 1) * flags.seeds):
            for kind in HOSTILE[1:4]:
                source = cache.images(f"demo-{name}-{kind}-{seed}", skewed, pool, kind, seed)
                fields = _OF_THE_DEMO | {"data.source": source} | _two_classes(kind, seed)
                yield Case(f"demo shifted, {kind}", f"{name} {seed}", fields)


def _cifar(flags: Any, cache: Cache) -> tuple[str, Images]:
    model = cache.model("small_resnet", "cifar", 6, class_folders, flags.cifar / "train", 32, 40_000)
    return model, cache.read("cifar", class_folders, flags.cifar / "test", 32, 10_000)


def _safety_pools(flags: Any, cache: Cache) -> list[tuple[str, Images, dict[str, Any]]]:
    model, clean = _cifar(flags, cache)
    return [("cifar", clean, {"model": model}), ("demo", cache.read("fashion", _fashion, "clean"), _OF_THE_DEMO)]


def _fashion(corruption: str) -> Images:
    trial = Planner().trial(read_config("auto")[0].updated({"data.corruptions": corruption, "data.shuffle": False}))
    return Images(_pixels(trial), trial.stream.visits[0].domain.labels, np.array(trial.stream.labelling.classes.names))


def _two_classes(kind: str, seed: int) -> dict[str, Any]:
    return {"data.classes": [seed % 10, (seed + 3) % 10]} if kind == "a rare class at 3 %" else {}


def _pixels(trial: Any) -> np.ndarray:
    batches = load_batches(trial.stream, trial.model.layout.inputs, trial.config.data.preprocess)
    return np.concatenate([images[real] for images, real in batches])


class Runner:
    """Drives the product's engine as the command does, and writes no files."""

    def __init__(self, scratch: Path) -> None:
        self._planner, self._compiler, self._scratch = Planner(), Compiler(), scratch

    def run(self, case: Case, epsilon: float, mix: str) -> dict[str, Any]:
        budget = {"epsilon": epsilon} if epsilon else {"mode": "clip"}
        config = read_config("auto")[0].updated(case.fields | budget | {"data.shuffle": "model" not in case.fields})
        trial = self._planner.trial(config)
        classes = np.array(trial.classifier.classes or range(trial.model.num_classes))
        labels = trial.stream.per_slot([visit.domain.labels for visit in trial.stream.visits]).ravel()
        if mix == "rough":
            rng = np.random.default_rng(zlib.crc32(case.stream.encode()))
            shares = (labels[:, None] == classes).mean(0) * _ROUGH ** rng.uniform(-1, 1, len(classes))
            trial = self._planner.trial(config.updated({"class_mix": dict(zip(classes, shares, strict=True))}))
        began = time.monotonic()
        *answers, phases = self._daily(trial) if case.daily else self._final(trial)
        scored = np.flatnonzero(labels >= 0)[_DAYS * _A_DAY * case.daily :]
        source, adapted = (100 * np.mean(classes[found[scored]] == labels[scored]) for found in answers)
        return {"source": source, "gain": adapted - source, "seconds": time.monotonic() - began, "phases": phases}

    def _final(self, trial: Any) -> tuple[Any, ...]:
        driver = PhasedDriver([trial], self._compiler, 0)
        driver.start([trial.recipe.noise_key()])
        for _ in driver.steps():
            pass
        forward, [adapted] = self._compiler.forward(trial), driver.adapted()

        def answers(model: Overlay) -> np.ndarray:
            batches = read_batches(trial, range(trial.stream.steps), forward.mesh, weigh_copies=True)
            return np.concatenate([np.argmax(forward.seen(model, some).output.logits, 1) for some in batches])

        return answers(SOURCE), answers(Overlay(adapted.tensors)), adapted.phases

    def _daily(self, trial: Any) -> tuple[Any, ...]:
        """An `Adapter` that is saved after each day's images. It is scored on those that it has not seen."""
        options = trial.config.model_dump(include={"epsilon", "class_mix", "public_data"})
        adapter, images = Adapter(trial.config.model, "auto", **options), _pixels(trial)
        folder = self._scratch / f"adapter-{time.time_ns()}"
        for day in np.arange(_DAYS * _A_DAY).reshape(_DAYS, -1):
            adapter(images[day], ids=day.tolist())
            adapter.save(folder)
            adapter = Adapter.restore(folder)
        return *(adapter.predict(images, source=source).argmax(1) for source in (True, False)), adapter.phases


def table(runs: list[dict[str, Any]]) -> str:
    rows = defaultdict(list)
    for run in runs:
        rows[run["row"], run["mix"], f"{run['epsilon']:g}" if run["epsilon"] else "no noise"].append(run)
    lines = [["", "class_mix", "ε", "runs", "source", "mean gain", "worst", "lost 3"]]
    for key, own in rows.items():
        source, gains = np.mean([run["source"] for run in own]), np.array([run["gain"] for run in own])
        figures = (len(own), f"{source:.1f}", f"{gains.mean():+.1f}", f"{gains.min():+.1f}", (gains <= -3).sum())
        lines.append([*key, *map(str, figures)])
    return aligned(lines)


PARTS: dict[str, Callable[[Any, Cache], Iterator[Case]]] = {
    part.__name__: part for part in (pacs, cifar, cells, demo, stylised, imagenet, safety, daily, skew, demo_skew)
}


def parser() -> argparse.ArgumentParser:
    def listed(text: str) -> list[str]:
        return text.split(",")

    made = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("parts", nargs="+", choices=PARTS)
    made.add_argument("--pacs", type=Path, help="the folder that has photo/, art_painting/, cartoon/ and sketch/")
    made.add_argument("--cifar", type=Path, help="the folder that has CIFAR-10's train/ and test/, in class folders")
    made.add_argument("--cells", type=Path, help="the folder that has the blood cells' Dataset 1/ and Dataset 2/")
    made.add_argument("--stylised", type=Path, help="the folder that has style-transfer-preprocessed-512/")
    made.add_argument("--photos", type=Path, help="ImageNet photos of 224 pixels, in WordNet-id folders")
    made.add_argument("--cache", type=Path, default=Path("runs/accuracy"))
    made.add_argument("--torch_python", default=sys.executable, help="a Python that has PyTorch and transformers")
    made.add_argument("--epsilons", type=listed, default="10,1", help="0 stands for no noise")
    made.add_argument("--mixes", type=listed, default="unknown,rough")
    made.add_argument("--corruptions", type=listed, default=CORRUPTIONS)
    made.add_argument("--only", default="", help="leaves out the cases whose row and stream do not contain this")
    made.add_argument("--model", default="microsoft/resnet-18", help="for imagenet and stylised")
    made.add_argument("--image_size", type=int, help="for imagenet")
    made.add_argument("--images", type=int, default=1000, help="for imagenet")
    made.add_argument("--dtype", default="float32", help="for imagenet")
    made.add_argument("--seeds", type=int, default=5, help="for safety and both kinds of skew")
    return made


def main(words: list[str] | None = None) -> None:
    flags = (reader := parser()).parse_args(words)
    for part in flags.parts:
        folder = {"imagenet": "photos", "safety": "cifar", "daily": "cifar", "skew": "cifar"}.get(part, part)
        if not part.startswith("demo") and not (getattr(flags, folder) and getattr(flags, folder).is_dir()):
            reader.error(f"{part} needs the folder --{folder}.")
    cache, log, runs = Cache(flags.cache, flags.torch_python), flags.cache / "runs.jsonl", []
    flags.cache.mkdir(parents=True, exist_ok=True)
    finished, runner = list(map(json.loads, log.read_text().splitlines())) if log.exists() else [], Runner(flags.cache)
    for case in (case for part in flags.parts for case in PARTS[part](flags, cache)):
        for mix in (mix for mix in case.mixes if mix in flags.mixes and flags.only in f"{case.row} {case.stream}"):
            for epsilon in map(float, flags.epsilons):
                key = {"row": case.row, "stream": case.stream, "mix": mix, "epsilon": epsilon}
                if not (run := next((run for run in finished if key.items() <= run.items()), None)):
                    run = key | runner.run(case, epsilon, mix)
                    with log.open("a") as file:
                        print(json.dumps(run), file=file)
                print(*key.values(), "{source:.1f} {gain:+.1f} in {seconds:.0f} s".format(**run), sep=", ", flush=True)
                runs.append(run)
    print(table(runs))


if __name__ == "__main__":
    set_up_process()
    main()
