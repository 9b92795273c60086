"""Checks a controller's nodes in a new session, and encodes values in their data types."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from asyncua import ua

from leeway.errors import InputError
from leeway.serving.connection import Connection
from leeway.serving.loop import Loop

_INTEGER_TYPES = {
    ua.VariantType.SByte: np.int8,
    ua.VariantType.Byte: np.uint8,
    ua.VariantType.Int16: np.int16,
    ua.VariantType.UInt16: np.uint16,
    ua.VariantType.Int32: np.int32,
    ua.VariantType.UInt32: np.uint32,
    ua.VariantType.Int64: np.int64,
    ua.VariantType.UInt64: np.uint64,
}
_FLOAT_TYPES = (ua.VariantType.Float, ua.VariantType.Double)
_TYPES_BY_ID = {
    ua.NodeId(ua.Int32(each.value)): each
    for each in (ua.VariantType.Boolean, *_INTEGER_TYPES, *_FLOAT_TYPES)
}
_MAX_HEARTBEAT = 32767  # Fits a PLC's INT.
_WRITE_BIT = 1 << ua.AccessLevel.CurrentWrite


@dataclass
class NodeWriter:
    """Builds one controller's write requests. It is the only source of written nodes."""

    outputs: list[tuple[str, ua.VariantType]]
    heartbeat: tuple[str, ua.VariantType]
    count: int

    @classmethod
    async def bind(cls, loop: Loop, connection: Connection) -> Self | None:
        """Return the writer of `loop`, or None in shadow mode.

        Raises:
            InputError: If a node does not exist, or cannot take the values written to it.
        """
        config = loop.config
        read_nodes = {f"inputs.{name}": node for name, node in config.inputs.items()}
        read_nodes = read_nodes | {"enable": config.enable, "plant_time": config.plant_time}
        table = "offsets" if config.offsets else "outputs"
        written = {f"{table}.{name}": config.output_nodes[name] for name in loop.output_names}
        written |= {"heartbeat": config.heartbeat} if written and config.heartbeat else {}
        nodes = {key: node for key, node in (read_nodes | written).items() if node}

        def build_error(key: str, cause: str) -> InputError:
            return InputError(f"{key} = '{nodes[key]}' of '{config.name}' {cause}.")

        results = await connection.read([*nodes.values()], ua.AttributeIds.DataType)
        types = {}
        for key, result in zip(nodes, results, strict=True):
            if result.status:
                cause = f"is not a variable of {config.endpoint} ({result.status}). Correct it"
                raise build_error(key, cause)
            types[key] = _TYPES_BY_ID.get(result.value)
        if not written:
            return None
        written_nodes = [nodes[key] for key in written]
        levels = await connection.read(written_nodes, ua.AttributeIds.UserAccessLevel)
        for key, level in zip(written, levels, strict=True):
            if level.value is not None and not level.value & _WRITE_BIT:
                raise build_error(key, "is read-only for this user. Grant write access to it")
        outputs = []
        for name in loop.output_names:
            key, values = f"{table}.{name}", loop.get_discrete_values(name)
            if (node_type := types[key]) is None or not _can_represent(node_type, values):
                raise build_error(key, "cannot hold this output. Give a node of Float or Double")
            outputs.append((nodes[key], node_type))
        if (node_type := types["heartbeat"]) not in (*_INTEGER_TYPES, *_FLOAT_TYPES):
            raise build_error("heartbeat", "is not a number. Give a node of an integer type")
        assert node_type is not None
        (heartbeat,) = await connection.read([nodes["heartbeat"]])
        count = heartbeat.value if isinstance(heartbeat.value, int) else 0
        return cls(outputs, (nodes["heartbeat"], node_type), count)

    def encode_outputs(self, values: list[float]) -> list[tuple[str, ua.Variant]]:
        return [
            (node, _encode_value(value, node_type))
            for (node, node_type), value in zip(self.outputs, values, strict=True)
        ]

    def encode_next_heartbeat(self) -> tuple[str, ua.Variant]:
        node, node_type = self.heartbeat
        integer_type = _INTEGER_TYPES.get(node_type, np.int16)
        self.count = self.count % min(_MAX_HEARTBEAT, np.iinfo(integer_type).max) + 1
        return node, _encode_value(self.count, node_type)


def _can_represent(node_type: ua.VariantType, discrete_values: tuple[float, ...] | None) -> bool:
    """Return whether a node takes every one of `discrete_values`, or any number if that is None."""
    if node_type in _FLOAT_TYPES or discrete_values is None:
        return node_type in _FLOAT_TYPES
    if node_type == ua.VariantType.Boolean:
        return discrete_values == (0, 1)
    limits = np.iinfo(_INTEGER_TYPES[node_type])
    return all(x == round(x) and limits.min <= x <= limits.max for x in discrete_values)


def _encode_value(value: float, node_type: ua.VariantType) -> ua.Variant:
    if node_type in _FLOAT_TYPES:
        return ua.Variant(float(value), node_type)
    return ua.Variant(
        bool(value) if node_type == ua.VariantType.Boolean else round(value), node_type
    )
