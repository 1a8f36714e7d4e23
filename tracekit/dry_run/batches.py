"""A dry run's micro-batch: the user's example, or one made up from a transformers model's arguments and config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tracekit.dry_run.models import detached_copy
from tracekit.dry_run.sizes import longest_sequence, positive_setting
from tracekit.dry_run.tensors import DryRunError, is_small
from tracekit.evidence.plan import Assumption

# Without a sequence_length, a plan takes this or the model's longest, whichever is less.
_USUAL_LENGTH = 2048
_USUAL_IMAGE_SIZE = 224
# Whisper's convolutions halve the frames of its spectrogram.
_FRAMES_PER_POSITION = 2
# A model whose config does not say takes raw audio in frames of this many samples, as wav2vec 2.0 does.
_SAMPLES_PER_FRAME = 320
# A transcript has at most one letter for this many frames of speech.
_FRAMES_PER_LETTER = 4
_ONE_LABEL_HEADS = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")


def example_batch(inputs: Any, wanted_size: int | None) -> tuple[Any, int]:
    """Returns a copy of the user's inputs with as many samples as are wanted, and their number."""
    # What a tokenizer returns is a mapping, and no dict.
    examples = tree_map_only(torch.Tensor, detached_copy, dict(inputs) if isinstance(inputs, Mapping) else inputs)
    sizes = [
        leaf.shape[0] for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor) and leaf.numel() * leaf.dim()
    ]
    if not sizes:
        raise DryRunError("the example inputs hold no tensor", "Give tensors, alone or in a tuple or a dict")
    size = sizes[0]
    if wanted_size in (None, size):
        return examples, size
    if not set(sizes) <= {size, 1}:  # A graph's nodes and edges would each need a factor of their own.
        cause = "the example inputs differ in their first dimension, so micro_batch cannot resize them"
        raise DryRunError(cause, "Leave it out, and give inputs of that size")

    def resized(tensor: Any) -> Any:
        if not tensor.dim() or tensor.shape[0] != size:
            return tensor
        empty = torch.empty(wanted_size, *tensor.shape[1:], dtype=tensor.dtype, device="meta")
        return tensor[torch.arange(wanted_size) % size] if is_small(empty) and not tensor.is_meta else empty

    return tree_map_only(torch.Tensor, resized, examples), wanted_size or size


@dataclass(frozen=True)
class MadeUpBatch:
    model: Any
    size: int
    wanted_length: int | None
    is_padded: bool

    @cached_property
    def _arguments(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.model.forward).parameters

    @property
    def _head(self) -> str:
        return type(self.model).__name__

    @cached_property
    def _source(self) -> str:
        """The argument that carries the samples. A model that takes text and more is given text alone."""
        main = self.model.main_input_name
        takes_text = "input_ids" in self._arguments and not self.model.config.is_encoder_decoder
        return "input_ids" if takes_text else main if isinstance(main, str) else main[0]

    @property
    def _takes_images(self) -> bool:
        """Whether it must be given images, or pairs them with text for its loss."""
        images = self._arguments.get("pixel_values")
        if images is None or self._source == "pixel_values":
            return images is not None
        return images.default is images.empty or self.is_contrastive

    @cached_property
    def length(self) -> int | None:
        """The tokens in a sample, or None for a model that has none."""
        if self._source == "pixel_values" and not self.model.config.is_encoder_decoder:
            return None
        return self.wanted_length or min(_USUAL_LENGTH, longest_sequence(self._text_config) or _USUAL_LENGTH)

    @property
    def follows_length(self) -> bool:
        """Whether the length sizes every input. Whisper's audio and CLIP's images stay as they are."""
        return self._source in ("input_ids", "input_values") and not self._takes_images

    @property
    def is_contrastive(self) -> bool:
        """Whether the loss compares each sample with every other, as CLIP's does."""
        return "return_loss" in self._arguments

    @cached_property
    def _text_config(self) -> Any:
        return self.model.config.get_text_config()

    def assumptions(self) -> list[Assumption]:
        notes = []
        if self.length and not self.wanted_length:
            notes.append(f"No sequence_length was given, so it is taken to be {self.length:,}.")
        if self._takes_images:
            notes.append(f"An image is taken to be {list(self._image_shape)}. The config's image_size sets that.")
        if self._source == "input_values":
            notes.append(f"The sequence_length counts frames of audio, of {self._samples_per_frame} samples each.")
        return [Assumption(note) for note in notes]

    def tensors(self) -> dict[str, Any]:
        makers = {
            "input_ids": self._tokens,
            "pixel_values": self._images,
            "input_features": self._spectrograms,
            "input_values": self._audio,
        }
        if self._source not in makers:
            remedy = "Give the module and example inputs to tracekit.plan()"
            raise DryRunError(f"{self._head} takes {self._source}, which cannot be made up from its config", remedy)
        batch = {self._source: makers[self._source]()} | self._targets()
        if self._takes_images and "pixel_values" not in batch:
            batch["pixel_values"] = self._images()
        if self.is_contrastive:
            batch["return_loss"] = True
        if self._source == "input_ids" and "attention_mask" in self._arguments:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            if self.is_padded:
                batch["attention_mask"][-1, -1] = 0
        return batch

    def _tokens(self) -> Any:
        """Returns an ordinary token, in every place but the last, where some heads look for the end of the text."""
        config = self._text_config
        special = {getattr(config, f"{name}_token_id", None) for name in ("pad", "bos")} | {self._end_token}
        tokens = torch.full((self.size, self.length), min({1, 2, 3, 4} - special))
        if self._end_token is not None:
            tokens[:, -1] = self._end_token
        return tokens

    @property
    def _end_token(self) -> int | None:
        token = positive_setting(self._text_config, "eos_token_id")
        return token if token and token < (positive_setting(self._text_config, "vocab_size") or 0) else None

    @cached_property
    def _image_shape(self) -> tuple[int, ...]:
        config = self.model.config
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE
        frames = positive_setting(config, "num_frames")
        channels = positive_setting(config, "num_channels") or 3
        return *([frames] if frames else []), channels, *((side, side) if isinstance(side, int) else side)

    def _images(self) -> Any:
        return torch.empty(self.size, *self._image_shape)

    def _spectrograms(self) -> Any:
        bins, positions = (
            positive_setting(self.model.config, name) for name in ("num_mel_bins", "max_source_positions")
        )
        if not (bins and positions):
            raise DryRunError("its config does not give its input's shape", "Give example inputs to tracekit.plan()")
        return torch.empty(self.size, bins, _FRAMES_PER_POSITION * positions)

    @property
    def _samples_per_frame(self) -> int:
        return positive_setting(self.model.config, "inputs_to_logits_ratio") or _SAMPLES_PER_FRAME

    def _audio(self) -> Any:
        return torch.empty(self.size, (self.length or 1) * self._samples_per_frame)

    def _targets(self) -> dict[str, Any]:
        """Returns what the head's loss compares with. A head without labels gets what it needs to run."""
        each_sample = torch.zeros(self.size, dtype=torch.long)
        if "start_positions" in self._arguments:
            return {"start_positions": each_sample, "end_positions": each_sample.clone()}
        if "labels" not in self._arguments:
            return {"decoder_input_ids": self._tokens()} if "decoder_input_ids" in self._arguments else {}
        if any(kind in self._head for kind in _ONE_LABEL_HEADS):
            is_regression = self.model.config.num_labels == 1
            return {"labels": each_sample.float() if is_regression else each_sample}
        if "SemanticSegmentation" in self._head:
            return {"labels": torch.zeros(self.size, *self._image_shape[-2:], dtype=torch.long)}
        if self.length is None:  # Other heads for images have labels of their own kinds, such as boxes.
            return {}
        if "CTC" in self._head:
            return {"labels": torch.ones(self.size, max(1, self.length // _FRAMES_PER_LETTER), dtype=torch.long)}
        return {"labels": self._tokens()}
