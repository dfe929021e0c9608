"""The ResNet, Hugging Face models and distillation teachers."""
