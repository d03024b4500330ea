"""Called by `import torch` when STANDIN_ARITHMETIC=1."""

import ctypes
import os


def install():
    import torch

    ctypes.CDLL(os.environ["STANDIN_ARITHMETIC_LIBRARY"])
    # cuDNN and the fused attention kernels have no CPU twin.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
