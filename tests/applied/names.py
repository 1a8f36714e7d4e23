"""Finds which of the names in a folder's names.json no library has: python -m tests.applied.names FOLDER"""

import inspect
import json
import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name

import accelerate
import deepspeed
import diffusers
import lightning
import torch
import transformers
import trl
from deepspeed.runtime.precision_config import DeepSpeedFP16Config
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION, DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

TAKING_ARGUMENTS = (
    *(torch.utils.data.DataLoader, fsdp.FullyShardedDataParallel, lightning.Trainer),
    *(transformers.Trainer, transformers.TrainingArguments, transformers.LlamaForCausalLM.forward),
    *(trl.DPOTrainer, trl.DPOConfig, trl.GRPOConfig),
)
HAVING_MEMBERS = (
    *(torch.Tensor, torch.cuda, torch.nn.Module, torch.nn.functional, torch.autograd.graph),
    *(torch, torch.utils.hooks.RemovableHandle),
    *(fsdp.FSDPModule, checkpoint_wrapper, transformers.PreTrainedModel, transformers.GenerationConfig()),
    *(accelerate.Accelerator, fsdp.FullyShardedDataParallel),
    *(diffusers.DiffusionPipeline, diffusers.UNet2DConditionModel),
)
CONFIG_BLOCKS = {
    "": (DeepSpeedZeroConfig, DeepSpeedZeroOffloadOptimizerConfig),
    "zero_optimization.": (DeepSpeedZeroConfig,),
    "fp16.": (DeepSpeedFP16Config,),
}


def known_names():
    names = {name for one in TAKING_ARGUMENTS for name in inspect.signature(one).parameters}
    names |= {name for one in HAVING_MEMBERS for name in dir(one)}
    for prefix, blocks in CONFIG_BLOCKS.items():
        names |= {prefix + (one.alias or name) for block in blocks for name, one in block.model_fields.items()}
    names.add(ZERO_OPTIMIZATION)
    names |= {key for key in vars(deepspeed.runtime.constants).values() if isinstance(key, str)}
    names |= {path.name for path in Path(deepspeed.utils.__file__).parent.iterdir()} | set(
        deepspeed.ops.__compatible_ops__
    )
    # It is built in, so only its schema names its arguments.
    names |= {one.name for one in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments}
    # It takes its arguments as **kwargs, and lists them in its documentation.
    documentation = transformers.PreTrainedModel.from_pretrained.__doc__
    return names | {line.split()[0] for line in documentation.splitlines() if "*optional*" in line}


def can_be_found(name):
    for whole_name in (name, f"deepspeed.{name}"):
        try:
            resolve_name(whole_name)
        except (ImportError, AttributeError):
            continue
        return True
    return shutil.which(name) is not None


if __name__ == "__main__":
    folder, known = Path(sys.argv[1]), known_names()
    unknown = [name for name in json.loads((folder / "names.json").read_text()) if name not in known]
    (folder / "results.json").write_text(json.dumps([name for name in unknown if not can_be_found(name)]))
