"""Tensors that the user has put on a device by name, which the planner then places around."""

import weakref
from collections.abc import Container, Iterator
from dataclasses import replace

from fitroom.core.options import LaunchOptions
from fitroom.core.shape import Shape, Tensor
from fitroom.planning.patterns import matching
from fitroom.planning.sums import CPU, Sums, add_up, sums_of

_MOST_REMEMBERED = 8
_known: dict[int, dict[object, Sums]] = {}  # by a shape's identity, as its plain sums are


def tensor_names(shape: Shape) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in shape.tensors)


def sums_with_overrides(shape: Shape, options: LaunchOptions) -> Sums:
    if not (options.override_tensor or options.n_cpu_ffn):
        return sums_of(shape)
    if id(shape) not in _known:
        weakref.finalize(shape, _known.pop, id(shape), None)
    known = _known.setdefault(id(shape), {})
    key = options.override_tensor, options.n_cpu_ffn
    sums = known.get(key)
    if sums is None:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        sums = known[key] = _divided(shape, options)
    return sums


def _rules(shape: Shape, options: LaunchOptions) -> Iterator[tuple[str, str]]:
    """A pattern and its device, in the order of the command."""
    for override in options.override_tensor:
        pattern, _, device = override.rpartition("=")
        yield pattern, device
    layers = min(options.n_cpu_ffn or 0, len(shape.layers + shape.mtp_layers))
    if layers:
        yield rf"^blk\.({'|'.join(map(str, range(layers)))})\.ffn_(up|down|gate)\.", CPU


def _divided(shape: Shape, options: LaunchOptions) -> Sums:
    whole = sums_of(shape)
    names = tensor_names(shape)
    device_of: dict[str, str] = {}
    for pattern, device in _rules(shape, options):
        found = matching(pattern, names)
        if not isinstance(found, str):
            device_of = dict.fromkeys(found, device) | device_of  # the first match wins
    overridden = {
        device: _only(shape, {name for name in device_of if device_of[name] == device})
        for device in sorted(set(device_of.values()))
    }
    return replace(
        _only(shape, set(names) - device_of.keys()),
        overridden=overridden,
        key=whole.key,
        activations=whole.activations,
        expert_weights_per_byte=whole.expert_weights_per_byte,
        read_bytes=whole.read_bytes,
        total_bytes=whole.total_bytes,
        total_weights=whole.total_weights,
    )


def _only(shape: Shape, names: Container[str]) -> Sums:
    """The others stay in their places, empty."""
    tensors = (t if t.name in names else Tensor(t.name, (0,), t.type, 0) for t in shape.tensors)
    return add_up(replace(shape, tensors=tuple(tensors)))
