"""The building blocks of ZeRO++, which FSDP2 and `ZeroPlusPlusOptimizer` share."""
