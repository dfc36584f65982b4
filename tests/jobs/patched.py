"""Compares every loaded function, class and module before, during and after a recording, and prints what changed."""

import json
import sys
import types

import torch
import torch._dynamo
from torch.utils.data import DataLoader, dataloader

import gpuflow
from gpuflow.probes import session  # noqa: F401  # so that its imports are not taken for patches
from gpuflow.probes.core.patches import places_of
from gpuflow.probes.patch_table import PATCHES, TRIALS

MODULES = [module for name, module in sys.modules.items() if not name.startswith(("gpuflow", "__main__"))]
OWNERS = [module for module in MODULES if type(module) is types.ModuleType or module is torch]
OWNERS += {id(one): one for module in OWNERS for one in vars(module).values() if issubclass(type(one), type)}.values()


def function_in(value):
    value = value.__func__ if type(value) in (staticmethod, types.MethodType) else value
    return value if type(value) is types.FunctionType else None


def snapshot(owners=OWNERS):
    """The id of each function's code, and of each other thing that can be called or bound."""
    found = {}
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if (callable(value) or type(value) is classmethod) and not name.startswith("_gpuflow"):
                found[id(owner), name] = id(value)
                if function := function_in(value):
                    found[id(function), name] = id(function.__code__)
    return found


def changed(before, after):
    return {key for key in after if after[key] != before.get(key) and (key in before or key[0] in CLASS_IDS)}


CLASSES = [owner for owner in OWNERS if issubclass(type(owner), type)]
CLASS_IDS = set(map(id, CLASSES))
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def train(steps, look=lambda step: None):
    for step, x in enumerate(DataLoader(torch.ones(steps, 8))):
        model(x.cuda()).sum().backward()
        optimizer.step()
        look(step)


def look(step):
    if step == 5:
        during.update(snapshot())
    if step > 5 and step % 7 == 0:
        classes.append({key: value for key, value in snapshot(CLASSES).items() if key[0] in CLASS_IDS})


train(2)
before, during, classes = snapshot(), {}, []
with gpuflow.profile(stacks="off"):
    train(60, look)
    iterators = dataloader._BaseDataLoaderIter.__subclasses__()
    places = [place for kind in iterators for place in places_of("epoch start", kind)]
    for name, patch in PATCHES.items():
        for module in {target.partition(":")[0] for target in patch.targets} & sys.modules.keys():
            places += places_of(name, None, module) if patch.when != TRIALS else []
listed = {(id(owner), name) for owner, name in places}
spliced = {id(function_in(getattr(owner, name))) for owner, name in places}
patched = changed(before, during)
result = {
    "patched": len(patched),
    "unlisted": [name for owner, name in patched - listed if owner not in spliced],
    "classes that changed between steps": [name for later in classes for _, name in changed(classes[0], later)],
    "left behind": [name for _, name in changed(before, snapshot())],
}
print(json.dumps(result))
