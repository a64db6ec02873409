"""Contracts on the structure, types and shapes of inputs and outputs."""

from tunecli.contracts.checking import check_specs, enforce_declared
from tunecli.contracts.model_spec import ModelSpec
from tunecli.contracts.nested_dict import NestedDict
from tunecli.contracts.tensor_spec import (
    JAXTensorSpec,
    NPTensorSpec,
    TensorSpec,
    TFTensorSpec,
    TorchTensorSpec,
)

__all__ = [
    "JAXTensorSpec",
    "ModelSpec",
    "NPTensorSpec",
    "NestedDict",
    "TFTensorSpec",
    "TensorSpec",
    "TorchTensorSpec",
    "check_specs",
    "enforce_declared",
]
