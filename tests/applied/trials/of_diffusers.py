"""Advice on diffusers' models and pipelines."""

from tempfile import mkdtemp
from unittest import mock

import diffusers
import torch

from tests.applied.trials.harness import trial
from tests.applied.trials.jobs import ROUGHLY_THE_SAME, Job, assert_recomputes_and_resumes, build, random_numbers

diffusers.logging.set_verbosity_error()


def _noise(step, model, *shape):
    return torch.randn(2, *shape, generator=random_numbers(step)).to(model.dtype)


def _with_loss(model):
    def loss(step):
        if isinstance(model, diffusers.SD3Transformer2DModel):
            text = {"encoder_hidden_states": _noise(step, model, 4, 8), "pooled_projections": _noise(step, model, 8)}
        else:
            text = {}
        found = model(_noise(step, model, 3, 8, 8), timestep=torch.tensor([1, 5]), **text).sample
        return found.float().sub(1).square().mean()

    model.loss = loss
    return model


def unet():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    return _with_loss(diffusers.UNet2DModel(**blocks, **sizes))


def sd3():
    widths = ("attention_head_dim", "joint_attention_dim", "caption_projection_dim", "pooled_projection_dim")
    sizes = {"sample_size": 8, "in_channels": 3, "out_channels": 3, "num_layers": 2, "num_attention_heads": 1}
    return _with_loss(diffusers.SD3Transformer2DModel(**dict.fromkeys(widths, 8), **sizes))


@trial((unet, sd3), "diffusers: checkpointing")
def checkpointing(kind, call):
    job = Job(kind)
    call.run(model=job.model)
    assert_recomputes_and_resumes(job)


@trial((unet, sd3), "diffusers: load-in-16-bits")
def loading_in_16_bits(kind, call):
    model, folder = build(kind), mkdtemp(dir=".")
    model.save_pretrained(folder)
    loaded = call.run(folder, from_pretrained=type(model).from_pretrained)
    assert loaded.dtype == torch.bfloat16
    Job(kind, _with_loss(loaded).train()).assert_trains_and_resumes(ROUGHLY_THE_SAME)


def kl_autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, sample_size=16)


def tiny_autoencoder():
    sizes = {f"{side}_block_out_channels": (8, 8, 8, 8) for side in ("encoder", "decoder")}
    return diffusers.AutoencoderTiny(**sizes)


@trial((kl_autoencoder, tiny_autoencoder), "diffusers: smaller-evaluation-batch")
def decoding_in_pieces(kind, slicing, tiling):
    vae, batches = build(kind).eval(), []
    latents = _noise(0, vae, 4, 20, 20)
    whole = vae.decode(latents).sample
    vae.decoder.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    slicing.run(vae=vae)
    torch.testing.assert_close(vae.decode(latents).sample, whole, atol=1e-4, rtol=1e-3)
    tiling.run(vae=vae)
    assert (vae.decode(latents).sample.shape, vae.use_tiling, set(batches)) == (whole.shape, True, {1})


@trial((diffusers.DDPMPipeline, diffusers.DDIMPipeline), "diffusers: quantise-or-spread")
def offloading_a_pipeline(kind, call):
    pipeline = kind(build(unet).eval(), diffusers.DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def images():
        return pipeline(generator=random_numbers(0), num_inference_steps=2, output_type="np").images

    before = images()
    # The call refuses to run without an accelerator, so the CPU stands in for one.
    with mock.patch("diffusers.pipelines.pipeline_utils.get_device", return_value="cpu:0"):
        call.run(pipeline=pipeline)
        assert hasattr(pipeline.unet, "_hf_hook")
        assert (images() == before).all()
