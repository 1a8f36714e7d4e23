"""Tiny models of transformers, with random weights."""

from functools import cache
from tempfile import mkdtemp

import transformers
from safetensors.torch import save_model

from tests.applied.trials.jobs import DEVICE, VOCABULARY, WIDTH, build, tokens

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def with_loss(model):
    def loss(step, wrapper=None):
        ids = tokens(step).to(DEVICE)
        return (wrapper or model)(input_ids=ids, labels=ids).loss

    model.loss = loss
    return model


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return with_loss(transformers.LlamaForCausalLM(transformers.LlamaConfig(**_IDS, **sizes, use_cache=False)))


def frozen_llama():
    """Its embeddings and its first layer's attention are frozen, as much is in fine-tuning."""
    model = llama()
    for module in (model.model.embed_tokens, model.model.layers[0].self_attn):
        module.requires_grad_(False)
    return model


def gpt2():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(**_IDS, **no_dropout, n_embd=WIDTH, n_layer=2, n_head=2, use_cache=False)
    config.tie_word_embeddings = False
    return with_loss(transformers.GPT2LMHeadModel(config))


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**_IDS, **sizes, dropout_rate=0, decoder_start_token_id=0)
    return with_loss(transformers.T5ForConditionalGeneration(config))


DECODERS = (llama, gpt2)
LANGUAGE_MODELS = (frozen_llama, t5)


@cache
def saved(kind):
    """Returns the model's class, and a folder that it can be loaded from."""
    model, folder = build(kind), mkdtemp(dir=".")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_model(model, f"{folder}/model.safetensors")  # save_pretrained() would write nothing on a second rank.
    return type(model), folder
