"""python -m benchmarks [NAME...] runs the named benchmarks, or all. It exits with 1 if a target is missed."""

import os
import platform
import sys
from functools import partial

import torch

from benchmarks import (
    acting,
    attacks,
    audit,
    auto_attack,
    costs,
    deployed,
    diagnosis,
    diagnosis_cost,
    failure_to_fix,
    fuzzing,
    guidance,
    health,
    labelling,
    lrc,
    mcdc,
    memory,
    overhead,
    scale,
    startup,
    study_cost,
    surprise,
    task_adult,
    task_detection,
    task_generation,
    task_segmentation,
    task_tokens,
    task_transcription,
)

BENCHMARKS = {
    "resnet20": overhead.resnet20,
    "resnet20-python": overhead.resnet20_from_python,
    "resnet50": overhead.resnet50,
    "lenet5": overhead.lenet5,
    "costs": costs.resnet20,
    "startup": startup.commands,
    "surprise": surprise.against_dnn_tip,
    "memory": memory.suite_growth,
    **{f"scale-{name}": partial(scale.growth, name) for name in scale.CASES},
    "minimize": acting.minimizing,
    "report": acting.report,
    "gaps": acting.gaps,
    "rank": acting.ranking,
    "rank-copies": labelling.near_copies,
    "rank-gaps": labelling.gaps,
    "failure-to-fix": failure_to_fix.resnet20,
    "lrc": lrc.conditions,
    "lrc-junk": lrc.junk,
    "fuzz-cifar": fuzzing.cifar,
    "fuzz-mnist": fuzzing.mnist,
    "fuzz-photos": fuzzing.photos,
    "fuzz-speed": fuzzing.speed,
    "fuzz-speed-resnet50": fuzzing.speed_resnet50,
    **{f"guidance-{name}": partial(guidance.compare, case) for name, case in guidance.CASES.items()},
    "guidance-windows-again": guidance.repeat_windows,
    "fuzz-memory": fuzzing.memory,
    "pgd": attacks.pgd,
    "auto-resnet": auto_attack.resnet20,
    "auto-lenet": auto_attack.lenet5,
    "auto-lenet-l2": auto_attack.lenet5_l2,
    "auto-misleading": auto_attack.misleading_gradients,
    "auto-verified": auto_attack.verified_cases,
    "cw": attacks.cw,
    "jsma": attacks.jsma,
    "clever": attacks.clever,
    "mcdc": mcdc.resnet20,
    "mcdc-growth": mcdc.growth,
    "distilbert": overhead.distilbert,
    "distilgpt2": deployed.distilgpt2,
    "onnx": deployed.onnx,
    "audit": audit.resnet20,
    "check-slices": diagnosis.planted_slices,
    "check-gaps": diagnosis.planted_gaps,
    "check-large-groups": diagnosis.large_groups,
    "check-end-to-end": diagnosis.end_to_end,
    "check-usps": diagnosis.usps,
    "check-imdb": diagnosis.imdb,
    "check-adult": diagnosis.adult,
    "check-false-findings": diagnosis.false_findings,
    "check-cost": diagnosis_cost.against_measure,
    "check-growth": diagnosis_cost.growth,
    "leaks": health.leaks,
    "leak-cost": health.leak_cost,
    "suspect-labels": health.suspect_labels,
    "adult": task_adult.overhead,
    "adult-reference": task_adult.reference,
    "adult-findings": task_adult.findings,
    "segmentation": task_segmentation.overhead,
    "segmentation-reference": task_segmentation.reference,
    "segmentation-shifts": task_segmentation.shifts,
    "segmentation-memory": task_segmentation.memory,
    "detection": task_detection.overhead,
    "detection-reference": task_detection.reference,
    "detection-memory": task_detection.memory,
    "transcription": task_transcription.overhead,
    "transcription-whisper": task_transcription.whisper,
    "transcription-reference": task_transcription.reference,
    "transcription-memory": task_transcription.memory,
    "generation-t5": partial(task_generation.overhead, task_generation.FLAN_T5, 400),
    "generation-decoder": partial(task_generation.overhead, task_generation.SMOLLM, 64),
    "generation-equality": task_generation.equality,
    "generation-topics": task_generation.planted_topics,
    "generation-memory": task_generation.memory,
    "tokens-equality": task_tokens.equality,
    "tokens-overhead": task_tokens.overhead,
    "tokens-memory": task_tokens.memory,
    "study-cost": study_cost.correlation,
}


def main(names: list[str]) -> int:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. Choose from: {', '.join(BENCHMARKS)}.")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}"
    )
    missed = 0
    for name in names or BENCHMARKS:
        for figure in BENCHMARKS[name]():
            print(figure, flush=True)
            missed += not isinstance(figure, str) and not figure.met
    return int(missed > 0)


sys.exit(main(sys.argv[1:]))
