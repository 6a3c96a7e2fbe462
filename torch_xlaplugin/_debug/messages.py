"""The fields of XLA's protocol buffers that we use. Parsing preserves the other fields.

jaxlib ships no Python classes for these messages. Each field is written as "number name type", and
`*` marks a repeated one. A map is declared as a list of entries, which is its wire format.
"""

from typing import Any

from google.protobuf import (  # type: ignore[import-untyped]
    descriptor_pb2,
    descriptor_pool,
    message_factory,
)

_MESSAGES = {
    # xplane.proto
    "Space": "1 planes *Plane, 2 errors *string, 4 hostnames *string",
    "Plane": "1 id int64, 2 name string, 3 lines *Line, 4 event_metadata *EventEntry, "
    "5 stat_metadata *StatEntry",
    "EventEntry": "1 key int64, 2 value EventMetadata",
    "StatEntry": "1 key int64, 2 value StatMetadata",
    "EventMetadata": "1 id int64, 2 name string, 4 display_name string, 5 stats *Stat",
    "StatMetadata": "1 id int64, 2 name string",
    "Line": "1 id int64, 2 name string, 3 timestamp_ns int64, 4 events *Event",
    "Event": "1 metadata_id int64, 2 offset_ps int64, 3 duration_ps int64, 4 stats *Stat",
    "Stat": "1 metadata_id int64, 2 double_value double, 3 uint64_value uint64, "
    "4 int64_value int64, 5 str_value string, 6 bytes_value bytes, 7 ref_value uint64",
    # hlo.proto and xla_data.proto
    "Hlo": "1 module Module",
    "Module": "1 name string, 3 computations *Computation, 17 frames FrameIndex",
    "Computation": "2 instructions *Instruction, 5 id int64",
    "Instruction": "1 name string, 7 metadata OpMetadata, 35 id int64, 36 operand_ids *int64, "
    "38 called_computation_ids *int64",
    "OpMetadata": "2 op_name string, 3 source_file string, 4 source_line int32, "
    "15 stack_frame_id int32",
    "FrameIndex": "1 files *string, 2 functions *string, 3 locations *Location, 4 frames *Frame",
    "Location": "1 file int32, 2 function int32, 3 line int32",
    "Frame": "1 location int32",
    # profiler_service.proto and profiler_options.proto
    "Request": "1 duration_ms uint64, 4 options Options, 9 emit_xspace bool",
    "Options": "2 host_tracer_level uint32, 3 device_tracer_level uint32, 5 version uint32, "
    "7 enable_hlo_proto bool, 8 start_timestamp_ns uint64, 9 duration_ms uint64",
    "Response": "6 files *File, 8 space Space",
    "File": "1 name string, 2 data bytes",
}


def _classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profiler.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


Space, Hlo, Request, Response = map(_classes().__getitem__, ("Space", "Hlo", "Request", "Response"))
