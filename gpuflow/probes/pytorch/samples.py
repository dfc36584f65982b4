"""Names a sample by its file or key, where its dataset keeps a list of them."""

from __future__ import annotations

import bisect
from pathlib import PurePath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuflow.probes.core.objects import attributes, class_attribute, is_a
from gpuflow.probes.core.safety import guarded
from gpuflow.record.masking import mask_text

LISTS = (
    "samples", "imgs", "im_files", "image_files", "img_files", "image_paths", "img_paths", "file_paths", "filepaths",
    "filenames", "files", "paths", "images", "keys", "ids",
)  # fmt: skip
LONGEST_NAME = 300  # a longer string is the sample itself, such as a text


@guarded("sample name")
def sample_name(dataset: Any, index: int) -> str | None:
    fields, lookup = attributes(dataset), class_attribute(type(dataset), "__getitem__")
    if lookup is Subset.__getitem__:
        inner = _item(fields["indices"], index)
        return sample_name(fields["dataset"], inner) if type(inner) is int else None
    if lookup is ConcatDataset.__getitem__:
        part = bisect.bisect_right(ends := fields["cumulative_sizes"], index)
        return sample_name(fields["datasets"][part], index - (ends[part - 1] if part else 0))
    for field in LISTS:
        entry = _item(fields.get(field), index)
        entry = _item(entry, 0) if type(entry) in (tuple, list) else entry  # a file and its label
        if is_a(entry, str, PurePath) and type(entry).__module__.partition(".")[0] in ("builtins", "pathlib", "numpy"):
            return mask_text(name) if 0 < len(name := str(entry)) <= LONGEST_NAME else None
    return None


def _item(sequence: Any, index: int) -> Any:
    kind = type(sequence)
    if kind in (list, tuple, range):
        return sequence[index] if -len(sequence) <= index < len(sequence) else None
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray") and sequence.ndim == 1 and 0 <= index < len(sequence):
        return sequence.item(index)
    return None
