"""`PRIVACY.md`: an export's statement on one page, for a reader who is no expert. It follows from `privacy.json`."""

import math
import re
import statistics
from collections.abc import Mapping
from typing import Any

from dptta_jax import __version__
from dptta_jax.errors import printable
from dptta_jax.privacy.statement import ALL_NIGHTS, rounded_up

PAGE = "PRIVACY.md"
_NORMAL = statistics.NormalDist()
_NOT_PROTECTED = """## What is not protected

- The predictions, scores and reports of the run. Only the files in this folder may be shared.
- The files' names, labels, ids and dates, and so whether a file was there at all.
- What the images have in common, such as the look of one scanner. The model is meant to learn that.
- The images on which the source model was trained, and any that were given as public data.
- Other models that were adapted to the same images. Sharing several gives a larger ε than each has alone.
- Choices that someone made after looking at results on these images, such as of settings or among models."""


def statement_page(stored: Mapping[str, Any]) -> str:
    privacy, stages = stored["privacy"], stored["history"]["stages"]
    if privacy:
        opening = [_protected(privacy, stages), _in_plain_words(privacy), _NOT_PROTECTED]
    elif stored["history"]["epsilon_in_all_stages"] is None:
        opening = [
            "**This model has no privacy guarantee.** It may reveal any image that it was adapted to, so keep it as "
            "you keep those images."
        ]
    else:
        total = rounded_up(stored["history"]["epsilon_in_all_stages"])
        before = f"Its earlier stages have ε = {total} in all." if stages else "There is nothing to protect."
        opening = [f"This is a copy of the source model, which was not adapted here. {before}"]
    parts = ["# Privacy statement", *opening, *[_stages(stages)] * bool(stages), _files(stored)]
    return "\n\n".join(parts) + "\n"


def _protected(privacy: Mapping[str, Any], stages: list[dict[str, Any]]) -> str:
    unit = re.sub(r"\(.*\) ", "", privacy["unit"], flags=re.DOTALL)  # without the column that a user named
    lines = [
        f"This model was adapted to private images under differential privacy, with **ε = {_epsilon(privacy)}** and "
        f"**δ = {privacy['delta']:g}**.",
        "## What is protected",
        f"The content of any one **{unit}** is protected: ε limits what anyone who holds the model can learn of it.",
    ]
    if unit == "image":
        lines.append("A person who is in several images has less protection than that.")
    elif privacy["unit"].startswith("record of"):
        lines.append("The operator stated that limit of images, and must make sure that no record went over it.")
    else:
        lines.append(f"The software enforced that limit, with this definition of a record: {_code(privacy['unit'])}.")
    if ALL_NIGHTS in privacy.get("covers", ()):
        lines.append("The model is adapted night after night. This one ε covers it and all its earlier versions.")
    if photo := privacy.get("epsilon_per_photo"):
        lines.append(f"Each photo was used in several versions. For all of them together, ε = {rounded_up(photo)}.")
    if len(stages) > 1:
        lines.append(f"The figures are for a record that was used in all {len(stages)} stages below.")
    return "\n\n".join([*lines, *(f"**Caveat.** {caveat}" for caveat in privacy.get("caveats", ()))])


def _in_plain_words(privacy: Mapping[str, Any]) -> str:
    # The best attack on a μ-GDP mechanism is the best test between two normal distributions that are μ apart.
    mu = privacy["mu"]
    right, found = (math.ceil(100 * _NORMAL.cdf(z)) for z in (mu / 2, mu + _NORMAL.inv_cdf(0.01)))
    return (
        "## What ε means\n\n"
        "A smaller ε is stronger protection, and δ allows for a tiny chance that it fails. Suppose that someone holds "
        "the model and all the other images, and must say which of two equally likely candidates was used. A coin toss "
        f"is right 50 times in 100. They can be right at most **{right} times in 100**. A test that wrongly says "
        f'"it was used" once in 100 times finds at most {found} in 100 of those that were used.'
        + " **So this ε gives little protection.**"
        * (right > 90)
    )


def _stages(stages: list[dict[str, Any]]) -> str:
    rows = [["Stage", "Method", "Records", "Images", "ε", "Software"], ["---"] * 6]
    for number, stage in enumerate(stages, 1):
        unknown = "the weights were replaced" if stage.get("weights_replaced") else "not recorded"
        counts = ["not recorded" if (n := stage.get(key)) is None else f"{n:,}" for key in ("records", "images")]
        epsilon = _epsilon(stage["privacy"]) if stage["privacy"] else "no guarantee"
        method, version = (_code(stage[key]) if stage.get(key) else unknown for key in ("method", "version"))
        rows.append([str(number), method, *counts, epsilon, version])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    about = "The counts reveal nothing of the images' content, so they may include copies and unreadable files."
    return f"## How the model was adapted\n\n{table}\n\n{about}"


def _files(stored: Mapping[str, Any]) -> str:
    is_one = "model.safetensors" in stored["files"]
    what = "of `model.safetensors`" if is_one else "of the weight files' own hashes, joined in the order of their names"
    return (
        "## Which model this is about\n\n"
        f"It was written by dptta_jax {__version__}, and `privacy.json` has it in full. It holds only for the weights "
        f"with this SHA-256 hash, {what}:\n\n    {stored['weights_sha256']}\n\n"
        f"The source model's weights had:\n\n    {stored['source_sha256']}\n\n"
        "Approved by: ______________________  Date: ______________"
    )


def _epsilon(privacy: Mapping[str, Any]) -> str:
    return rounded_up(privacy["epsilon"])


def _code(text: object) -> str:
    """Text that a user chose, which must not become markup."""
    return "`" + " ".join(printable(str(text)).replace("`", "'").replace("|", "/").split()) + "`"
