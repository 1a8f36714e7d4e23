"""Samples images with a diffusers pipeline, whose autoencoder decodes the whole batch at the end."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

vae = AutoencoderKL(
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    sample_size=512,
)
transformer = DiTTransformer2DModel(num_layers=4, sample_size=64, out_channels=8)
pipeline = DiTPipeline(transformer, vae, DDIMScheduler()).to("cuda", torch.float16)
images = pipeline(class_labels=list(range(16)), num_inference_steps=5, output_type="np").images
