"""What Accelerate and the transformers Trainer need to use a Loader. Lightning needs nothing.

`RayExecutor` has batches made on a Ray cluster. No library is imported until it is used.
"""

from stoker._engine.executors.ray.settings import RayExecutor
from stoker._extras.accelerate import gather_for_metrics, prepare
from stoker._extras.transformers import TrainerMixin

__all__ = ["RayExecutor", "TrainerMixin", "gather_for_metrics", "prepare"]
