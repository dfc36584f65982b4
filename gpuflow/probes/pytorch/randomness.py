"""Random generators: those that a dataset keeps for itself, and whether anything has drawn from one."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import bases_of, class_attribute, is_a
from gpuflow.probes.core.reach import SCALARS, Reached, lineage
from gpuflow.probes.pytorch.tensors import undispatched, unseen

# One call of these reseeds an object and all the transforms inside it.
_RESEEDS = {"albumentations": "set_random_seed", "monai": "set_random_state"}


class OwnGenerator(NamedTuple):
    """`path` and `how` say what to reseed: the generator itself, or the transform that owns it."""

    path: str | None  # None where no single expression leads to it
    how: str  # a method that takes a seed, or the name of NumPy's bit generator
    value: Any


def method_of(value: Any) -> str | None:
    """Returns how to reseed this value, or None if it is not a random generator."""
    if is_a(value, random.Random):
        return None if is_a(value, random.SystemRandom) else "seed"
    if is_a(value, torch.Generator):
        return "manual_seed"
    kinds = lineage(value)
    if ("numpy", "Generator") in kinds:
        return type(_native(value, "bit_generator")).__name__
    return "seed" if ("numpy", "RandomState") in kinds else None


def private_among(found: list[Reached]) -> list[OwnGenerator]:
    """Finds the dataset's own generators. DataLoader reseeds only the global ones, so workers would repeat these."""
    shared, owners, private = set(map(id, shared_generators())), list[tuple[str, str]](), []
    for path, value, sampled, *_ in (one for one in found if type(one.value) not in SCALARS):
        for method in {_RESEEDS[package] for package, _ in lineage(value) if package in _RESEEDS}:
            owners += [(path, method)] * bool(class_attribute(type(value), method))
        if id(value) not in shared and (how := method_of(value)):
            path, how = next((owner for owner in owners if path.startswith(f"{owner[0]}.")), (path, how))
            private.append(OwnGenerator(None if sampled else path, how, value))
    return private


def shared_generators() -> list[Any]:
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return [one for one in (vars(random)["_inst"], torch.default_generator, numpy) if one is not None]


def state_of(generator: Any) -> int:
    """A checksum, which changes with every draw. It is the same in two processes whose copies draw the same."""
    if is_a(generator, random.Random):
        return hash(random.Random.getstate(generator)[1]) & 0xFFFFFFFF
    if is_a(generator, torch.Generator):
        with unseen(), undispatched():
            return zlib.crc32(bytes(torch.Generator.get_state(generator).tolist()))
    is_legacy = ("numpy", "RandomState") in lineage(generator)
    return zlib.crc32(pickle.dumps(_native(generator, "_bit_generator" if is_legacy else "bit_generator").state))


def _native(generator: Any, name: str) -> Any:
    """Reads an attribute through NumPy's own class, so that no subclass's code runs."""
    return vars(bases_of(type(generator))[-2])[name].__get__(generator)
