"""The layers of Hugging Face's `transformers`, imported only once a model has them."""

import torch
from transformers import pytorch_utils

from cubelet.torch.products import linear


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight.t(), self.bias)
