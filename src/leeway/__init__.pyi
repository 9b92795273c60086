"""The public API. `lazy_loader` reads this file, and imports each name on first use."""

from .api.collect import collect as collect
from .api.demo import demo as demo
from .api.evaluate import evaluate as evaluate
from .api.excite import Excitation as Excitation
from .api.excite import excite as excite
from .api.export import Export as Export
from .api.export import export as export
from .api.identify import Identification as Identification
from .api.identify import identify as identify
from .api.inspect import inspect as inspect
from .api.report import report as report
from .api.serve import serve as serve
from .api.serve import serve_plant as serve_plant
from .api.train import Run as Run
from .api.train import train as train
from .api.tune import Tuning as Tuning
from .api.tune import tune as tune
from .data.log import Log as Log
from .data.task import Task as Task
from .errors import InputError as InputError
from .errors import LeewayError as LeewayError
from .evaluation.sweeps import Evaluation as Evaluation
from .readers.reading import read_log as read_log
from .runtime.controller import Controller as Controller
from .runtime.controller import Move as Move
from .studies.run import study as study
