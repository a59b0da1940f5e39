"""Every use of torch's private interfaces by checkpoints."""

import torch
from torch.distributed.checkpoint.metadata import Metadata

METADATA_GLOBALS = {
    "torch": {"Size", *(name for name, each in vars(torch).items() if isinstance(each, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
"""All that the pickle of a checkpoint's metadata may name, by module."""


def data_files(metadata: Metadata) -> set[str]:
    return {each.relative_path for each in metadata.storage_data.values()}


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set
