"""Small random checkpoints of each supported kind. tools/check_against_pytorch.py records their expected logits."""

import functools

import jax.numpy as jnp
from safetensors.numpy import load_file, save_file

from tests.helpers import REFERENCE, write_timm_model, write_transformers_model

EXPECTED = REFERENCE / "variant_logits.npz"


def _in_precision(dtype, folder):
    path = write_timm_model(folder) / "model.safetensors"
    save_file({name: tensor.astype(dtype) for name, tensor in load_file(path).items()}, path)
    return folder


def _timm(**settings):
    return functools.partial(write_timm_model, depth=2, **settings)


VARIANTS = {  # how to write it, and the size to run it at if not its own
    "class token": (_timm(), None),
    "average pooling": (_timm(global_pool="avg"), None),
    "no class token": (_timm(global_pool="avg", class_token=False, fc_norm=False, qkv_bias=False), None),
    "deit3": (_timm(architecture="deit3_small_patch16_224"), None),
    "patch 4": (_timm(patch_size=4, classes=7, mlp_ratio=2.5, act_layer="quick_gelu"), None),
    "half precision": (functools.partial(_in_precision, jnp.float16), None),
    "bfloat16": (functools.partial(_in_precision, jnp.bfloat16), None),
    "resized": (_timm(), 32),
    "deit3 shrunk": (_timm(architecture="deit3_small_patch16_224", patch_size=2), 8),
    "transformers": (write_transformers_model, None),
    "transformers tanh": (
        functools.partial(write_transformers_model, hidden_act="gelu_new", layer_norm_eps=0.01),
        None,
    ),
    "transformers resized": (write_transformers_model, 32),
}
