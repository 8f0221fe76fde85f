"""`transformers serve` with every model kernelized. It takes that command's arguments, but for --continuous-batching.

    pip install "transformers[serving]"
    python examples/serve.py moonshotai/Kimi-Linear-48B-A3B-Instruct --port 8000

The command has no option for this, and loads each model in a process of its own. So this replaces its loader.
"""

import sys
from typing import Any

from transformers.cli.serving import model_manager
from transformers.cli.transformers import main

import gattn


class KernelizingLoader(model_manager.ModelLoader):
    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        model, processor = super().load_model_and_processor(*args, **kwargs)
        print(f"gattn swapped {len(gattn.kernelize(model))} modules", flush=True)
        return model, processor


if __name__ == "__main__":
    if "--continuous-batching" in sys.argv:
        sys.exit("--continuous-batching is not supported: transformers' paged cache can't hold these models' states")
    model_manager.ModelLoader = KernelizingLoader
    sys.argv.insert(1, "serve")
    main()
