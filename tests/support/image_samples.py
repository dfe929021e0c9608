"""Directories of generated images, and tiny image classifiers with random weights."""

import numpy as np
import torch
from PIL import Image

CLASS_COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def write_images(root, count=10, seed=0, classes=CLASS_COLORS, suffix=".png"):
    """Write `count` noisy images of different sizes for each class, and return `root`."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            noise = rng.integers(-40, 40, (*rng.integers(20, 60, 2), 3))
            pixels = (noise + CLASS_COLORS.get(name, 128)).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{seed}-{index}{suffix}")
    return root


def save_timm_model(directory, architecture="test_resnet", label_names=None, **arguments):
    import timm

    torch.manual_seed(0)
    overlay = {"input_size": (3, 32, 32), "mean": MEAN, "std": STD, "crop_pct": 0.8}
    model = timm.create_model(
        architecture,
        num_classes=len(label_names) if label_names else 7,
        pretrained_cfg_overlay=overlay,
        **arguments,
    )
    _perturb_weights(model)
    config = {"label_names": label_names}
    timm.models._hub.save_for_hf(model, directory, config, safe_serialization=True)
    return directory


def save_transformers_model(directory, architecture="vit"):
    import transformers

    torch.manual_seed(0)
    options = {"image_mean": MEAN, "image_std": STD}
    if architecture == "vit":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 32, "patch_size": 8}
        config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        processor = transformers.ViTImageProcessor(size=32, **options)
    else:
        sizes = {"hidden_sizes": [16, 16], "depths": [1, 1]}
        config = transformers.ResNetConfig(embedding_size=8, **sizes)
        if architecture == "convnext":
            config = transformers.ConvNextConfig(num_stages=2, **sizes)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, **options)
    config.num_labels = 7
    model = transformers.AutoModelForImageClassification.from_config(config)
    _perturb_weights(model)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _perturb_weights(model):
    """A zero-initialized residual branch would leave the layers before it without a gradient."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
