"""The slides' Caltech101 study: exact and inexact solvers against time, and what kernel learning gains."""

import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from kernwerk.report import Lines
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier
from kernwerk_plugins.matrix_kernel._learner import Learner
from kernwerk_plugins.matrix_kernel._problem import FitSettings, TrainingData
from pages import Page, table
from reproductions.caltech_kernels import STAGES, Kernels, images_of, pretrained, stage_kernels, untrained
from reproductions.kept import Arrays, folder_for, kept
from reproductions.public_data import data_file

LAM, P = 0.001, 1.7
_SLIDES = {"output_step": "hazan", "hazan_steps": 300, "accelerate": False, "prune": False}
SOLVERS: dict[str, dict[str, Any]] = {
    "exact": {**_SLIDES, "ridge_step": "eigen"},
    "inexact": {**_SLIDES, "ridge_step": "cg"},
    "default": {},
}
_MOST_SECONDS, _QUICK_ITERATIONS, _QUICK_CLASSES = 90, 20, 4
_AVERAGE = "plain average"


def run(page: Page, folder: Path, quick: bool) -> None:
    archive = data_file("caltech101/caltech101.zip")
    folder, parts = folder_for(folder, archive), [images_of(archive, part) for part in ("train", "test")]
    if quick:
        classes = sorted({PurePosixPath(name).parent.name for name in parts[0]})[:_QUICK_CLASSES]
        parts = [[name for name in part if PurePosixPath(name).parent.name in classes][::3] for part in parts]
    kernels = stage_kernels(untrained if quick else pretrained, archive, *parts, folder)
    limit = {"max_iter": _QUICK_ITERATIONS} if quick else {}
    courses = {name: kept(folder, name, course, kernels, own | limit) for name, own in SOLVERS.items()}
    closely = kept(folder, "closely", course, kernels, {"tol": 1e-4} | limit)
    lowest = min(each["objective"].min() for each in (closely, *courses.values()))
    page.put("caltech-solvers", _solvers(page, courses, lowest))
    page.put("caltech-accuracy", _accuracies(kernels, folder))


def course(kernels: Kernels, changes: Mapping[str, Any]) -> dict[str, list[float]]:
    """The objective and the test accuracy after each iteration, against the CPU time of one thread.

    It drives the estimator's own learner, because the estimator cannot predict in the middle of a fit.
    """
    settings, threads = FitSettings(lam=LAM, p=P, **changes), torch.get_num_threads()
    targets = torch.nn.functional.one_hot(torch.from_numpy(kernels.train_labels)).double()
    learner = Learner(settings, TrainingData(None, torch.from_numpy(kernels.train), targets, False, None, 0))
    learner.start()
    found: dict[str, list[float]] = {"seconds": [], "objective": [], "accuracy": []}
    seconds = 0.0
    torch.set_num_threads(1)
    while not learner.converged and seconds < _MOST_SECONDS and len(learner.history) < settings.max_iter:
        started = time.thread_time()
        found["objective"].append(learner.step().objective)
        seconds += time.thread_time() - started
        solution = learner.solution()
        scores = torch.tensordot(solution.weights, torch.from_numpy(kernels.test), 1) @ solution.coefficients
        found["accuracy"].append(np.mean(scores.argmax(1).numpy() == kernels.test_labels))
        found["seconds"].append(seconds)
    torch.set_num_threads(threads)
    return found


def _solvers(page: Page, courses: Mapping[str, Arrays], lowest: float) -> str:
    rows, objectives, accuracies = [], {}, {}
    for name, each in courses.items():
        seconds, excess = each["seconds"], 100 * (each["objective"] / lowest - 1)
        objectives[name], accuracies[name] = (seconds, excess), (seconds, 100 * each["accuracy"])
        reached = [
            next((f"{s:.1f}" for s in seconds[excess <= level]), "not reached") for level in (1, 0.5, 0.1)
        ]
        last = [
            f"{seconds[-1]:.1f}",
            len(seconds),
            f"{each['objective'][-1]:.4f}",
            f"{each['accuracy'][-1]:.1%}",
        ]
        rows.append([name, *reached, *last])
    axis, above = "CPU seconds of one thread", f"% above the lowest objective, {lowest:.4f}"
    figures = [
        page.figure(
            "caltech-objective", Lines("Objective against time", axis, above, objectives, log_x=True)
        ),
        page.figure(
            "caltech-accuracy",
            Lines("Accuracy against time", axis, "test accuracy, %", accuracies, log_x=True),
        ),
    ]
    columns = [
        "Solver",
        "Seconds to 1%",
        "to 0.5%",
        "to 0.1%",
        "Stopped at",
        "Iterations",
        "Objective",
        "Accuracy",
    ]
    return "\n\n".join([table(columns, rows), " ".join(figures)])


def _accuracies(kernels: Kernels, folder: Path) -> str:
    fixed = {"learn_weights": False, "output_kernel": "identity"}
    # Each model's stages, which are averaged, or None for the whole dictionary.
    models: dict[str, tuple[slice | None, dict[str, Any]]] = {
        **{f"{stage} alone": (slice(j, j + 1), fixed) for j, stage in enumerate(STAGES)},
        _AVERAGE: (slice(None), fixed),
        "learned weights": (None, {"output_kernel": "identity"}),
        "learned weights and output kernel": (None, {}),
    }
    fits = {
        name: [
            kept(folder, f"{name} {lam}", _fit, kernels, stages, own | {"lam": lam}) for lam in (LAM, "auto")
        ]
        for name, (stages, own) in models.items()
    }
    rows = []
    for name, (given, chosen) in fits.items():
        gain = 100 * (chosen["right"].astype(float) - fits[_AVERAGE][1]["right"])
        difference = f"{gain.mean():+.1f} ± {gain.std(ddof=1) / len(gain) ** 0.5:.1f}"
        accuracies = [f"{each['right'].mean():.1%}" for each in (given, chosen)]
        rows.append(
            [
                name,
                *accuracies,
                None if name == _AVERAGE else difference,
                f"{chosen['lam']:.1e}",
                float(chosen["error"]),
            ]
        )
    columns = [
        "Kernel",
        f"λ={LAM}",
        "λ cross-validated",
        "Less the average, points",
        "That λ",
        "Held-out error",
    ]
    return table(columns, rows)


def _fit(kernels: Kernels, stages: slice | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    train, test = (
        grams if stages is None else grams[stages].mean(0, keepdims=True)
        for grams in (kernels.train, kernels.test)
    )
    model = MatrixKernelClassifier(kernels="precomputed", standardize=False, p=P, **settings)
    model.fit(train, kernels.train_labels)
    error = len(model.classes_) * min(model.path_["mse"], default=np.nan)
    return {"right": model.predict(test) == kernels.test_labels, "lam": model.lam_, "error": error}
