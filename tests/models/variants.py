"""Small random checkpoints of each supported kind. tools/check_against_pytorch.py records their expected logits."""

import dataclasses
import functools
import json
import math
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.models.loading import load_layout
from dptta_jax.models.weights import parameter_shapes
from dptta_jax.trees import named_leaves

REFERENCE = Path(__file__).parent.parent / "reference"
EXPECTED = REFERENCE / "variant_logits.npz"
# Wide and tall, and with margins that timm and transformers round differently.
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (11, 13, 3), np.uint8)).resize(size)
    for size in ((71, 48), (45, 59))
]


@dataclasses.dataclass(frozen=True)
class Variant:
    config: dict
    preprocessor: dict | None = None
    image_size: int | None = None  # to run it at, if not its own
    dtype: type = np.float32
    unused: dict = dataclasses.field(default_factory=dict)

    def write_settings(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.preprocessor is not None:
            (folder / "preprocessor_config.json").write_text(json.dumps(self.preprocessor))
        return str(folder)

    def write(self, folder):
        layout, tensors = load_layout(self.write_settings(folder)), dict(self.unused)
        for name, leaf in named_leaves(parameter_shapes(layout)).items():
            keys = layout.stored_as(name)
            for key, part in zip(keys, layout.spec.parts(name, np.empty(leaf.shape), len(keys)), strict=True):
                tensors[key] = random_tensor(key, part.shape).astype(self.dtype)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return str(folder)


def random_tensor(name, shape):
    """Of a size at which every layer matters to the logits."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("weight") and len(shape) > 1:
        return noise / np.float32(math.sqrt(math.prod(shape[1:])))
    return np.exp(0.3 * noise) if name.endswith(("weight", "running_var")) else 0.5 * noise


@functools.cache
def _quick_options():
    """XLA's older CPU code generator compiles these small models in a third of the time, where it still exists."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def jit(function):
    return jax.jit(function, compiler_options=_quick_options())


def output_of(model, images=IMAGES):
    pixels = np.stack([preprocess(image, model.layout.inputs) for image in images])
    return jit(model.predictor())(model.params, pixels)


def timm_config(architecture, size=(32, 32), preprocessing=(), **args):
    usual = {"input_size": [3, *size], "crop_pct": 0.9, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    usual |= {"interpolation": "bicubic", "crop_mode": "center"} | dict(preprocessing)
    return {"architecture": architecture, "num_classes": 3, "model_args": args, "pretrained_cfg": usual}


def timm_vit(architecture="vit_tiny_patch16_224", **more):
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    return timm_config(architecture, (16, 16), **sizes | more)


def timm_convnext(architecture, **more):
    return timm_config(architecture, (64, 64), depths=[1, 1, 1, 1], dims=[8, 8, 8, 16], **more)


def timm_resnet(architecture, channels=(8, 8, 8, 16), size=(36, 36), **more):
    return timm_config(architecture, size, layers=[1] * len(channels), channels=channels, **more)


def timm_swin(size, **more):
    sizes = {"img_size": size, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "patch_size": 2}
    return timm_config("swin_tiny_patch4_window7_224", size, **sizes | more)


def torchvision_config(architecture):
    return timm_config(architecture) | {"library": "torchvision"}


def transformers_config(model_type, **settings):
    return {"model_type": model_type, "id2label": {"0": "ant", "1": "bee", "2": "cat"}} | settings


def transformers_vit(model_type="vit", **more):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers_config(model_type, **sizes | {"image_size": 16, "patch_size": 8} | more)


def transformers_convnet(model_type, **more):
    return transformers_config(model_type, **{"depths": [1, 2], "hidden_sizes": [8, 16], "num_stages": 2} | more)


def processor(family, **settings):
    return {"image_processor_type": f"{family}ImageProcessor"} | settings


_VIT, _DEIT = processor("ViT", size=16), processor("DeiT", size=19, crop_size=16)
_BIT, _CONVNEXT = processor("Bit", size=21, crop_size=16), processor("ConvNext", size=32)
_MASK_TOKEN = {"dinov2.embeddings.mask_token": np.ones((1, 8), np.float32)}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "patch_size": 2, "image_size": 16}
_COUNTER = {"bn1.num_batches_tracked": np.array(7)}
_TEACHER = ["DeiTForImageClassificationWithTeacher"]

VARIANTS = {
    "vit": Variant(timm_vit(patch_size=4, mlp_ratio=2.5, act_layer="quick_gelu"), dtype=np.float16),
    "vit pooled": Variant(timm_vit(global_pool="avg", preprocessing={"crop_mode": "squash"}), dtype=jnp.bfloat16),
    "vit without a token": Variant(timm_vit(global_pool="avg", class_token=False, fc_norm=False, qkv_bias=False)),
    "vit resized": Variant(timm_vit(), image_size=32),
    "vit grey": Variant(timm_vit(in_chans=1, depth=1)),
    "deit distilled": Variant(timm_vit("deit_tiny_distilled_patch16_224")),
    "deit3 shrunk": Variant(timm_vit("deit3_small_patch16_224", patch_size=2), image_size=8),
    "dinov2 with registers": Variant(timm_vit("vit_small_patch14_reg4_dinov2")),
    "swin oblong": Variant(timm_swin((12, 22))),
    "convnext hnf": Variant(timm_convnext("convnext_tiny_hnf")),
    "convnext mlp": Variant(timm_convnext("convnext_large_mlp", stem_type="overlap")),
    "convnext rms": Variant(timm_convnext("convnext_atto_rms", stem_type="overlap_tiered")),
    "convnext zepto": Variant(timm_convnext("convnext_zepto_rms_ols")),
    "convnextv2": Variant(timm_convnext("convnextv2_atto")),
    "resnet": Variant(timm_resnet("resnet18", preprocessing={"crop_pct": 1.15}), unused=_COUNTER),
    "resnet deep stem": Variant(timm_resnet("resnet26t", stem_width=8)),
    "resnet with groupnorm": Variant(timm_resnet("resnet50_gn", channels=(32,) * 4)),
    "resnext": Variant(timm_resnet("resnext50_32x4d", cardinality=2, base_width=32), image_size=24),
    "swin for another size": Variant(timm_swin((16, 24), img_size=16, strict_img_size=False)),
    "densenet": Variant(timm_config("densenet121", (44, 36), growth_rate=4, block_config=[2, 1], bn_size=2)),
    "mobilenetv2": Variant(timm_config("mobilenetv2_035", depth_multiplier=0.1, pad_type="same", output_stride=32)),
    "efficientnetv2": Variant(
        timm_config("tf_efficientnetv2_b0", (33, 36), channel_multiplier=0.2, depth_multiplier=0.1)
    ),
    "torchvision mobilenet": Variant(torchvision_config("mobilenet_v3_small")),
    "transformers vit": Variant(transformers_vit(hidden_act="gelu_new", layer_norm_eps=0.01), _VIT),
    "transformers vit resized": Variant(transformers_vit(), _BIT, image_size=32),
    "transformers one logit": Variant(
        transformers_vit(id2label={"0": "fracture"}, num_hidden_layers=1), _VIT | {"do_rescale": False, "image_std": 99}
    ),
    "transformers deit": Variant(
        transformers_vit("deit", architectures=["DeiTForImageClassification"]), _DEIT | {"do_resize": False}
    ),
    "transformers deit distilled": Variant(transformers_vit("deit", architectures=_TEACHER), _DEIT),
    "transformers dinov2": Variant(transformers_vit("dinov2", image_size=40), _BIT, unused=_MASK_TOKEN),
    "transformers dinov2 gated": Variant(transformers_vit("dinov2", use_swiglu_ffn=True), _BIT, 24, unused=_MASK_TOKEN),
    "transformers swin": Variant(transformers_config("swin", **_SWIN, layer_norm_eps=0.01), _VIT),
    "transformers swin padded": Variant(transformers_config("swin", **_SWIN), _VIT, image_size=22),
    "transformers convnext": Variant(transformers_convnet("convnext", layer_norm_eps=0.01), _CONVNEXT),
    "transformers convnextv2": Variant(transformers_convnet("convnextv2"), _CONVNEXT, image_size=16),
    "transformers resnet": Variant(
        transformers_convnet("resnet", embedding_size=8, downsample_in_bottleneck=True, hidden_act="silu"), _CONVNEXT
    ),
    "transformers resnet basic": Variant(
        transformers_convnet("resnet", embedding_size=8, layer_type="basic", downsample_in_first_stage=True),
        _CONVNEXT | {"size": 384},
    ),
}
