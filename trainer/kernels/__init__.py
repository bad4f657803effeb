"""Tuned GPU kernels that replace plain torch code. megatron/kernel_admission.py admits them."""
