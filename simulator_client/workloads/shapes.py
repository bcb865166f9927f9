"""Workflows of any size in the shapes of five Pegasus applications.

The stages are those of "Characterization of Scientific Workflows" (Bharathi and others). Each
stage's run time is drawn from about the range that it has in the public synthetic traces.
"""

from collections.abc import Callable, Iterable

import numpy as np

from service.core.dag import Dag
from service.core.errors import InvalidInputError
from service.core.specs import TaskSpec
from simulator_client.files.traces.draft import MAX_TASKS
from simulator_client.files.traces.trace import REFERENCE_SPEED


class Builder:
    def __init__(self, rng: np.random.Generator, reference_speed: float) -> None:
        self.rng = rng
        self.reference_speed = reference_speed
        self.tasks: list[TaskSpec] = []

    def add(self, kind: str, low: float, high: float, parents: Iterable[str] = ()) -> str:
        """Add a task that runs for `low` to `high` seconds, and return its id."""
        task_id = f"{kind}_{len(self.tasks)}"
        workload = round(self.rng.uniform(low, high), 2) * self.reference_speed
        self.tasks.append(TaskSpec(task_id, workload, kind, tuple(dict.fromkeys(parents))))
        return task_id


def _split(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _montage(build: Builder, size: int) -> None:
    images = max(1, round((size - 6) / (3.8 if size < 40 else 5.8)))
    projected = [build.add("mProjectPP", 13, 14) for _ in range(images)]
    fits = []
    for fit in range(size - 6 - 2 * images):
        overlap = [projected[fit % images], projected[(fit + 1 + fit // images) % images]]
        fits.append(build.add("mDiffFit", 10.3, 11, overlap))
    joined = build.add("mConcatFit", 0.07 * len(fits), 0.09 * len(fits), fits)
    model = build.add("mBgModel", 0.25 * images, 0.4 * images, [joined])
    corrected = [build.add("mBackground", 10.3, 11, [image, model]) for image in projected]
    table = build.add("mImgTbl", 0.25 * images, 0.5 * images, corrected)
    mosaic = build.add("mAdd", 0.5 * images, 0.7 * images, [table])
    shrunk = build.add("mShrink", 3, 7, [mosaic])
    build.add("mJPEG", 0.4, 0.9, [shrunk])


def _cybershake(build: Builder, size: int) -> None:
    ruptures = max(1, round(size / 14))
    ruptures += (size - ruptures) % 2  # The other stages add tasks two at a time.
    extracts = [build.add("ExtractSGT", 85, 200) for _ in range(ruptures)]
    seismograms, peaks = [], []
    for extract, count in zip(extracts, _split((size - ruptures - 2) // 2, ruptures), strict=True):
        for _ in range(count):
            seismograms.append(build.add("SeismogramSynthesis", 22, 64, [extract]))
            peaks.append(build.add("PeakValCalcOkaya", 0.6, 1.6, seismograms[-1:]))
    build.add("ZipSeis", 0.1, 0.8, seismograms)
    build.add("ZipPSA", 0.05, 0.4, peaks)


def _inspiral(build: Builder, size: int) -> None:
    for group_size in _split(size, max(1, round(size / 32))):
        pairs, odd = divmod(group_size - 2, 2)
        banks = [build.add("TmpltBank", 17, 19.5) for _ in range(pairs // 2)]
        first = [build.add("Inspiral", 230, 680, [bank]) for bank in banks]
        coincidence = build.add("Thinca", 4.5, 5.8, first)
        triggers = [build.add("TrigBank", 4.2, 5.9, [coincidence]) for _ in range(-(-pairs // 2))]
        second = [build.add("Inspiral", 230, 680, [bank]) for bank in triggers + triggers[:odd]]
        build.add("Thinca", 4.5, 5.8, second)


def _sipht(build: Builder, size: int) -> None:
    for group_size in _split(size, max(1, round(size / 31))):
        patterns = [build.add("Patser", 0.7, 1.8) for _ in range(group_size - 12)]
        joined = build.add("Patser_concate", 0.05, 0.12, patterns)
        searches = [
            build.add("Findterm", 900, 1900),
            build.add("RNAMotif", 20, 50),
            build.add("Transterm", 40, 65),
            build.add("Blast", 1900, 2900),
        ]
        srna = build.add("SRNA", 340, 530, searches)
        parsed = build.add("FFN_Parse", 1.2, 1.8, [srna])
        comparisons = [
            build.add("Blast_candidate", 4, 6, [srna]),
            build.add("Blast_QRNA", 1200, 1500, [srna]),
            build.add("Blast_synteny", 30, 36, [srna, parsed]),
            build.add("Blast_paralogues", 2.5, 6, [srna]),
        ]
        build.add("SRNA_annotate", 1.2, 2.2, [joined, srna, *comparisons])


def _epigenomics(build: Builder, size: int) -> None:
    merges = []
    lanes = max(1, round((size / 24) ** 0.5))
    for lane_size in _split(size - 2 - (lanes > 1), lanes):
        split = build.add("fastqSplit", 25, 105)
        mapped = []
        # A chunk has four stages; the few tasks left over become a second filtering pass.
        for chunk_size in _split(lane_size - 2, (lane_size - 2) // 4):
            chunk = split
            for _ in range(chunk_size - 3):
                chunk = build.add("filterContams", 4, 12, [chunk])
            chunk = build.add("sol2sanger", 1.2, 5, [chunk])
            chunk = build.add("fastq2bfq", 2.3, 6, [chunk])
            mapped.append(build.add("map", 2300, 5500, [chunk]))
        merges.append(build.add("mapMerge", 13, 26, mapped))
    merged = build.add("mapMerge", 13, 26, merges) if lanes > 1 else merges[0]
    index = build.add("maqIndex", 0.04, 0.06, [merged])
    build.add("pileup", 1300, 1700, [index])


# Each shape's builder, and the fewest tasks that hold all of its stages.
SHAPES: dict[str, tuple[Callable[[Builder, int], None], int]] = {
    "cybershake": (_cybershake, 5),
    "montage": (_montage, 9),
    "inspiral": (_inspiral, 6),
    "sipht": (_sipht, 13),
    "epigenomics": (_epigenomics, 8),
}


def generate(
    shape: str, size: int, rng: np.random.Generator, reference_speed: float = REFERENCE_SPEED
) -> Dag:
    """Generate a workflow of this shape with exactly `size` tasks."""
    if shape not in SHAPES:
        raise InvalidInputError(
            "unknown_shape", f"there is no shape {shape!r}; use one of {', '.join(SHAPES)}"
        )
    build_shape, smallest = SHAPES[shape]
    if not smallest <= size <= MAX_TASKS:
        raise InvalidInputError(
            "invalid_size", f"a {shape} workflow has {smallest} to {MAX_TASKS:,} tasks, not {size}"
        )
    builder = Builder(rng, reference_speed)
    build_shape(builder, size)
    return Dag(builder.tasks)
