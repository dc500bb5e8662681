"""What Accelerate and the transformers Trainer need to use a Loader. Lightning needs nothing.

Neither library is imported until it is used.
"""

from stoker.integrations.accelerate import gather_for_metrics, prepare
from stoker.integrations.transformers import TrainerMixin

__all__ = ["TrainerMixin", "gather_for_metrics", "prepare"]
