"""The public names of `kernwerk`."""

from kernwerk._arrays import as_codes, as_plain, as_tensor, is_categorical, pair_rows
from kernwerk._data.dataset import Data, Dataset
from kernwerk._data.dependence import Dependence
from kernwerk._data.images import ImagePreprocessing, find_images
from kernwerk._data.lazy import LazySplit
from kernwerk._data.scaling import Scaler
from kernwerk._data.typos import clip_mistyped
from kernwerk._distributed.devices import check_device
from kernwerk._distributed.memory import check_memory
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice, check_count, check_number
from kernwerk._interfaces.data import Inputs, Shape, Split
from kernwerk._interfaces.kernel import ClosedForm, Kernel
from kernwerk._interfaces.loss import Loss, align
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.solver import Problem, Solver, Step
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.centroids import MIN_STORED_ROWS, centroids
from kernwerk._prediction.corrections import Correction, Offset, Trend
from kernwerk._prediction.intervals import IntervalCalibration
from kernwerk._prediction.known import KnownRows
from kernwerk._prediction.predictor import Predictor, load
from kernwerk._registry.components import build
from kernwerk._registry.discovery import register
from kernwerk._registry.hooks import hookimpl
from kernwerk._registry.objects import open_dataset
from kernwerk._storage.checkpoint import read_tensors
from kernwerk._storage.writing import write_csv
from kernwerk._tables import Reading, class_indices, find_columns, numeric_columns, read_table
from kernwerk._tables.columns import group_columns, id_columns
from kernwerk._tables.encoding import Encoding, label_of
from kernwerk._tables.reading import parse_dates
from kernwerk._training.fitting import fit, fit_many

__all__ = [
    "MIN_STORED_ROWS",
    "Calibration",
    "ClosedForm",
    "Correction",
    "Data",
    "Dataset",
    "Dependence",
    "Encoding",
    "ImagePreprocessing",
    "Inputs",
    "IntervalCalibration",
    "Kernel",
    "KernwerkError",
    "KernwerkWarning",
    "KnownRows",
    "LazySplit",
    "Loss",
    "Model",
    "ModelFactory",
    "Offset",
    "Predictor",
    "Problem",
    "Ranks",
    "Reading",
    "Result",
    "Run",
    "Scaler",
    "Shape",
    "Solver",
    "Split",
    "Step",
    "Task",
    "Trend",
    "align",
    "as_codes",
    "as_plain",
    "as_tensor",
    "build",
    "centroids",
    "check_choice",
    "check_count",
    "check_device",
    "check_memory",
    "check_number",
    "class_indices",
    "clip_mistyped",
    "find_columns",
    "find_images",
    "fit",
    "fit_many",
    "group_columns",
    "hookimpl",
    "id_columns",
    "is_categorical",
    "label_of",
    "load",
    "numeric_columns",
    "open_dataset",
    "pair_rows",
    "parse_dates",
    "read_table",
    "read_tensors",
    "register",
    "write_csv",
]
