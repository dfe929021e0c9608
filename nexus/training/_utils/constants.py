"""Constants that losses, objectives and optimizers share."""

IGNORE = -100  # the target index that losses ignore, as in torch and Hugging Face
