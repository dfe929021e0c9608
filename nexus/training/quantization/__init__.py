"""Number formats, the block quantizer, stochastic rounding, and the quantized tensor subclass."""
