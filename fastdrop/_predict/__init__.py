"""Monte Carlo dropout: the statistics that all frameworks share, and NumPy's `predict`.

An adapter supplies the forward passes and converts their outputs to NumPy arrays.
"""

from .averaging import ForwardPass, average_passes, import_progress_bar
from .concatenation import PredictionConcatenator
from .numpy_predict import predict
from .prediction import Prediction
from .statistics import Average, SampleBatch, StatisticsOptions, parse_options
from .trees import LeafFunction, Path, format_output_path, get_leaves, map_leaves

__all__ = [
    "Average",
    "ForwardPass",
    "LeafFunction",
    "Path",
    "Prediction",
    "PredictionConcatenator",
    "SampleBatch",
    "StatisticsOptions",
    "average_passes",
    "format_output_path",
    "get_leaves",
    "import_progress_bar",
    "map_leaves",
    "parse_options",
    "predict",
]
