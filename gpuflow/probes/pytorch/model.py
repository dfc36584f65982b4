"""Describes the model and its optimizers, through weak references only."""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from types import FunctionType
from typing import Any, NamedTuple

import torch

from gpuflow.probes.core.objects import NATIVE_FIELDS, class_attribute, field, is_a
from gpuflow.probes.core.reach import lineage, names_in
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.pytorch.tensors import TENSOR, describe, is_readable, leaves, shape_of, tensors_in, unseen
from gpuflow.probes.pytorch.work import are_ids
from gpuflow.record.writer import Writer

MAX_ROOTS = 64
SEARCHED_FOR_A_COPY = 12  # modules, from the outermost inwards
_TABLE, _IMAGES = 2, 4  # With this many dimensions, torch's own layers take the first for the batch.
_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing", "activation_checkpointing", "use_checkpoint")
_ENVIRONMENTS = ("gymnasium", "gym", "envpool", "pettingzoo")
# These match class names. Models of fixed width read their last position, or mix all positions without a mask.
_FIXED_WIDTH = re.compile("Siglip|FNet")
_MASKS_PADDING = re.compile(
    r"For(\w+LM|(Sequence|Token)Classification|QuestionAnswering|ConditionalGeneration)|LMHeadModel|Sentence"
)
_MIXES_POSITIONS = re.compile("Conv1d|Mamba|LinearAtt|DeltaNet|Recurrent|RNN|LSTM|GRU|Rwkv")


class _Root(NamedTuple):
    """An outermost module. The main one is the largest of those that an optimizer trains."""

    trained: bool
    size: int
    module: weakref.ref[Any]
    copy: frozenset[int] = frozenset()  # the ids of any copy that it holds of itself, such as a moving average


class ModelProbe:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.has_optimizer = self.trains_in_eval_mode = self.a_copy_runs = False
        self._roots: dict[int, _Root] = {}
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._main: _Root | None = None
        self._inputs: tuple[int, list[str]] = (0, [])  # the element count and the shapes of the largest inputs
        self._earlier_inputs = self._inputs  # This leaves out the latest pass, which may have run out of memory.
        # These are totals over the training forward passes that were seen.
        self._passes = self._samples = self._tokens = self._exchanges = 0
        self._masked = self._rows_are_samples = self._follows_a_text_model = False
        self._takes_pictures: dict[bool, bool] = {}  # keyed by whether gradients are on
        self._updating: weakref.ref[Any] | None = None
        self._autocast: dict[str, Any] = {}  # autocast's dtype, for each device on which it was on
        self._written: dict[str, Any] = {}

    def saw_optimizer(self, optimizer: Any) -> bool:
        self.has_optimizer = True
        if is_new := id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            for module in [root.module() for root in self._roots.values() if root.size and not root.trained]:
                if module is not None:
                    self._add_root(module)
        self.trains_in_eval_mode = self.in_eval_mode
        return is_new

    def update_begins(self, optimizer: Any) -> None:
        """An update that runs out of memory never ends, and its optimizer may be the job's first."""
        self._updating = weakref.ref(optimizer)

    def saw_forward(self, module: Any, args: Any, kwargs: Any) -> bool:
        """Returns whether this outermost module has parameters. A loss or a transform has none."""
        known = self._roots.get(id(module))
        if known is None or known.module() is not module:
            if len(self._roots) >= MAX_ROOTS:
                self._roots = {key: one for key, one in self._roots.items() if one.size and one.module() is not None}
            known = self._add_root(module)
        elif self.main is None and known.size:
            self._main = known
        if self.is_main(module):
            with unseen():
                self._read_inputs(tensors_in((kwargs.get("input_ids"), args, kwargs)), kwargs)
        elif self._main and known.size > self._main.size:
            with unseen():
                self._follows_a_text_model |= any(map(are_ids, tensors_in((kwargs.get("input_ids"), args))[:1]))
        return bool(known.size)

    def _add_root(self, module: Any) -> _Root:
        with unseen():
            parameters, trained = parameters_of(module), set(map(id, self._trained()))
            size = sum(max(1, _count(parameter)) for parameter in parameters)
            is_trained = not trained.isdisjoint(map(id, parameters))
            copy = _copy_inside(module, parameters, trained) if is_trained else []
        root = self._roots[id(module)] = _Root(is_trained, size, weakref.ref(module), frozenset(map(id, copy)))
        if size and (self.main is None or (self._main and root[:2] > self._main[:2])):
            self._main = root
        return root

    def _read_inputs(self, inputs: list[Any], kwargs: dict[str, Any]) -> None:
        inputs, self._earlier_inputs = _distinct(inputs), self._inputs
        if (elements := sum(map(_count, inputs))) > self._inputs[0]:
            self._inputs = elements, describe(inputs)
        masks = {id(value) for name, value in kwargs.items() if "mask" in name}
        most = _TABLE + self._follows_a_text_model  # A text model's head takes a vector for each position.
        dense = (one for one in inputs if TENSOR.is_floating_point(one) and len(shape_of(one)) > most)
        self._takes_pictures[torch.is_grad_enabled()] = not masks >= set(map(id, dense))
        if inputs and (shape := shape_of(inputs[0])) and torch.is_grad_enabled():
            self._masked = any("mask" in name and is_readable(value) for name, value in kwargs.items())
            self._masked |= any(TENSOR.dtype.__get__(one) is torch.bool for one in inputs)
            is_usual = len(shape) >= _IMAGES or (len(shape) == _TABLE and not are_ids(inputs[0]))
            agree = all(shape_of(one)[:1] in ((), shape[:1]) for one in inputs)
            self._rows_are_samples = agree and (is_usual or "attention_mask" in kwargs)
            self._passes, self._samples = self._passes + 1, self._samples + shape[0]
            self._tokens += _count(inputs[0]) * are_ids(inputs[0])
            self._exchanges += field(self.main, "require_backward_grad_sync") is True

    def note_running(self, module: Any) -> None:
        """Notes the model of a job that died in its first step, when the probe for forward passes may have been off."""
        if id(module) not in self._roots:
            self._add_root(module)

    def read_precision(self) -> None:
        for device in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
            self._autocast[device] = torch.get_autocast_dtype(device)

    def copy_in(self, module: Any) -> frozenset[int]:
        return self._roots[id(module)].copy if id(module) in self._roots else frozenset()

    @property
    def tokens_seen(self) -> int:
        return self._tokens

    def trains(self, module: Any) -> bool:
        return id(module) in self._roots and self._roots[id(module)].trained

    def is_a_copy(self, module: Any) -> bool:
        """Tells whether a module copies the trained model or a part of it, as a reference or a moving average does."""
        own, trained = (Counter(map(_count, parameters_of(one))) for one in (module, self.main))
        return not self.trains(module) and own <= trained

    def has_parameters(self, module: Any) -> bool:
        return id(module) in self._roots and self._roots[id(module)].size > 0

    @property
    def main(self) -> Any:
        return self._main.module() if self._main else None

    @property
    def in_eval_mode(self) -> bool:
        return field(self.main, "training") is False

    def gpu(self) -> int | None:
        return _fullest_gpu(parameters_of(self.main)) if torch.cuda.is_initialized() else None

    def is_main(self, module: Any) -> bool:
        return self.main is module

    @guarded("model")
    def write(self, writer: Writer) -> None:
        with unseen():
            fields = self._describe()
        if fields and fields != self._written:
            self._written = fields
            writer.event("model", **fields)

    def _in_optimizers(self, name: str) -> list[Any]:
        optimizers = _distinct([*self._optimizers.values(), self._updating and self._updating()])
        return [one for each in optimizers for one in _tensors_among(field(each, name))]

    def _trained(self) -> list[Any]:
        return self._in_optimizers("param_groups")

    def footprint(self) -> dict[str, list[Any]]:
        """Returns the tensors that the model and its optimizers have on a GPU now."""
        parameters = self._parameters()
        modules = [part for root in self._roots.values() for part in modules_of(root.module())]
        parts = {
            "parameters": parameters + [one for part in modules for _, one in _members(part, "_buffers")],
            "gradients": [TENSOR.grad.__get__(one) for one in parameters if TENSOR.is_leaf.__get__(one)],
            "optimizer_state": self._in_optimizers("state"),
        }
        held = {name: _distinct(_tensors_among(part)) for name, part in parts.items()}
        return {name: [one for one in part if _is_on(one, "cuda")] for name, part in held.items()}

    def _parameters(self) -> list[Any]:
        held = [one for root in self._roots.values() for one in parameters_of(root.module())]
        return _distinct([*held, *self._trained()])

    def _counted(self) -> list[Any]:
        """Returns the parameters that a user would count, which leaves out a teacher and a moving average."""
        roots = [root for root in self._roots.values() if root.trained]
        optimized = self._trained() if roots else []  # With no trained module, the optimizer holds only copies.
        roots = roots or list({(type(root.module()), root.size): root for root in self._roots.values()}.values())
        parts = (part for root in roots for part in modules_of(root.module()) if id(part) not in root.copy)
        return _distinct([*(one for part in parts for one in own_parameters(part)), *optimized])

    def _describe(self) -> dict[str, Any] | None:
        if not (parameters := self._parameters()):
            return None
        counted = self._counted() or parameters
        largest, optimized = max(counted, key=_count), set(map(id, self._trained()))
        device = TENSOR.device.__get__(largest).type
        here = [parameter for parameter in parameters if _is_on(parameter, device)]
        trained = [one for one in here if TENSOR.requires_grad.__get__(one) and id(one) in optimized]
        states, modules = self._in_optimizers("state"), modules_of(self.main)
        orders = {field(part, "batch_first") for part in modules if type(field(part, "batch_first")) is bool}
        has_samples = self._passes and False not in orders and (self._rows_are_samples or True in orders)
        pads = any(is_a(part, torch.nn.Embedding) and field(part, "padding_idx") is not None for part in modules)
        main, inner, parallel = self.main, core_of(self.main), _parallelism(modules, parameters)
        inputs = self._earlier_inputs if self._earlier_inputs[0] else self._inputs
        dtypes = (str(TENSOR.dtype.__get__(one)).removeprefix("torch.") for one in sorted(trained, key=_count)[::-1])
        return {
            "name": type(inner).__name__ if inner is not None else "model",
            "parameters": sum(map(_count, counted)),
            "parameter_bytes": sum(map(local_bytes, here)),
            "gradient_bytes": sum(map(local_bytes, trained)),
            "optimizer_bytes": sum(local_bytes(value) for value in states if _is_on(value, device)),
            "device": device,
            "anomaly_detection": torch.is_anomaly_enabled() or self._written.get("anomaly_detection", False),
            "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
            "find_unused_parameters": field(main, "find_unused_parameters") is True,
            "inputs": inputs[1],
            "input_elements": inputs[0],
            "precision": _precision(self._autocast.get(device, TENSOR.dtype.__get__(largest)), device),
            "samples": self._samples / self._passes if has_samples else None,
            "tokens": self._tokens / self._passes if self._tokens else None,
            "may_pad": self._masked or pads,
            "takes_pictures": self._takes_pictures.get(True, self._takes_pictures.get(False)),
            "parallel": parallel,
            "exchanging": self._exchanges / self._passes if self._passes and parallel == "ddp" else None,
            "trained_dtype": next(dtypes, self._written.get("trained_dtype")),  # the optimizer may be gone by the exit
            "has_environments": any(name in sys.modules for name in _ENVIRONMENTS),
            **_as_a_language_model(modules),
            **_dense_tables(modules, trained),
            "compresses": bool(field(main, "_comm_hooks")),
            "checkpointing": _checkpoints(modules),
            "frozen_bytes": sum(local_bytes(one) for one in here if not TENSOR.requires_grad.__get__(one)),
        }


def core_of(module: Any) -> Any:
    """Returns the module inside the wrappers of DDP and torch.compile."""
    while wrapped := [part for name, part in _members(module, "_modules") if name in ("module", "_orig_mod")]:
        module = wrapped[0]
    return module


def _as_a_language_model(modules: list[Any]) -> dict[str, Any]:
    tables = [part for part in modules if is_a(part, torch.nn.Embedding)]
    configs = _distinct([field(part, "config") for part in modules])
    fillers = [field(part, "padding_idx") for part in tables] + [field(one, "pad_token_id") for one in configs]
    words = max((size for part in tables if type(size := field(part, "num_embeddings")) is int), default=0)
    scores = (size for part in modules if type(size := field(part, "out_features")) is int)
    attentions = (field(one, "_attn_implementation_internal") for one in configs)
    kinds = " ".join(kind.__name__ for kind in set(map(type, modules)))
    return {
        "ignores_width": False if _FIXED_WIDTH.search(kinds) else bool(_MASKS_PADDING.search(kinds)) or None,
        "pad_tokens": sorted({one for one in fillers if type(one) is int}),
        "vocabulary": words if words in scores else None,
        "attention": next((one for one in attentions if type(one) is str), None),
        "recurs_or_convolves": bool(_MIXES_POSITIONS.search(kinds)),
    }


def _dense_tables(modules: list[Any], trained: list[Any]) -> dict[str, int]:
    """The embeddings that train with a gradient for every row, and whose weight no other layer shares."""
    owners = Counter(id(one) for part in modules for one in own_parameters(part))
    tables = (part for part in modules if is_a(part, torch.nn.Embedding, torch.nn.EmbeddingBag))
    dense = {id(one) for part in tables if field(part, "sparse") is False for one in own_parameters(part)}
    weights = [one for one in trained if id(one) in dense and owners[id(one)] == 1]
    return {"table_rows": sum(shape_of(one)[0] for one in weights), "table_bytes": sum(map(local_bytes, weights))}


def _parallelism(modules: list[Any], parameters: list[Any]) -> str:
    names = {name for part in {type(one): one for one in modules}.values() for _, name in lineage(part)}
    if names & {"FullyShardedDataParallel", "FSDPModule"}:
        return "fsdp"
    if any(type(one).__name__ == "DTensor" for one in parameters):
        return "split"
    return "ddp" if "DistributedDataParallel" in names else "deepspeed" if "DeepSpeedEngine" in names else "none"


def _checkpoints(modules: list[Any]) -> bool | None:
    """Tells whether the model recomputes activations, or None if that depends on a condition that cannot be read."""
    flags = [value for part in modules for name in _CHECKPOINTING_FLAGS if type(value := field(part, name)) is bool]
    if any(flags) or any(type(part).__name__ == "CheckpointWrapper" for part in modules):
        return True
    forwards = (class_attribute(kind, "forward") for kind in set(map(type, modules)))
    names = {name for one in forwards if type(one) is FunctionType for name in names_in(one.__code__)}
    return None if not flags and names & {"checkpoint", "checkpoint_sequential"} else False


def gpu_of(optimizer: Any) -> int | None:
    """Returns the GPU that holds most of the weights that an optimizer trains."""
    return _fullest_gpu(_tensors_among(field(optimizer, "param_groups"))) if torch.cuda.is_initialized() else None


def _fullest_gpu(parameters: list[Any]) -> int | None:
    held: Counter[int] = Counter()
    with unseen():
        for parameter in parameters:
            if (device := TENSOR.device.__get__(parameter)).type == "cuda":
                held[device.index] += _count(parameter)
    return held.most_common(1)[0][0] if held else None


def _precision(kind: Any, device: str) -> str:
    name = str(kind).removeprefix("torch.")
    return "tf32" if name == "float32" and device == "cuda" and uses_tf32("matmul") else name


def uses_tf32(operation: str) -> bool:
    """Tells whether `matmul` or `conv` is allowed to use TF32."""
    if read := getattr(torch._C, "_get_fp32_precision_getter", None):  # from torch 2.9, where the older calls may raise
        return bool(read("cuda", operation) == "tf32")
    return bool(torch._C._get_cublas_allow_tf32() if operation == "matmul" else torch._C._get_cudnn_allow_tf32())


def _distinct(parameters: list[Any]) -> list[Any]:
    return list({id(parameter): parameter for parameter in parameters}.values())


def _members(module: Any, kind: str) -> list[tuple[str, Any]]:
    """Reads `_parameters` or `_modules` directly, since a subclass may override the methods that list them."""
    members = field(module, kind)
    if is_a(members, dict):
        return list(dict.items(members))
    return list(members.items()) if type(members).__module__.startswith("torch.jit.") else []


def modules_of(root: Any) -> list[Any]:
    modules, seen = [root], {id(root)}
    for module in modules:
        for _, part in _members(module, "_modules"):
            if id(part) not in seen:
                seen.add(id(part))
                modules.append(part)
    return modules


def own_parameters(module: Any) -> list[Any]:
    return [one for _, one in _members(module, "_parameters") if is_a(one, torch.Tensor)]


def parameters_of(root: Any) -> list[Any]:
    return _distinct([one for module in modules_of(root) for one in own_parameters(module)])


def _copy_inside(root: Any, parameters: list[Any], trained: set[int]) -> list[Any]:
    """The modules of a part that no optimizer trains, and whose parameters have the sizes of all the others."""
    sizes = Counter(map(_count, parameters))
    if any(times % 2 for times in sizes.values()):
        return []
    for part in modules_of(root)[1:SEARCHED_FOR_A_COPY]:
        own = parameters_of(part)
        if trained.isdisjoint(map(id, own)) and Counter(map(_count, own * 2)) == sizes:
            return modules_of(part)
    return []


def _tensors_among(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves(nest) if is_a(leaf, torch.Tensor)]


def _is_on(tensor: Any, device: str) -> bool:
    return bool(TENSOR.device.__get__(tensor).type == device)


def _count(tensor: Any) -> int:
    return int(TENSOR.numel(tensor))


def local_bytes(tensor: Any) -> int:
    """Of a sharded tensor, counts only this rank's part."""
    slot = class_attribute(type(tensor), "_local_tensor")
    local = slot.__get__(tensor) if type(slot) in NATIVE_FIELDS else field(tensor, "_local_tensor", tensor)
    return _count(local) * int(TENSOR.element_size(local))
