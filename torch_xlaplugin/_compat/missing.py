"""The names of torch_xla 2.9 that this package lacks, each with what to do instead."""

_SHARDING_NAMES = (
    "ShardingType XLAPatchedLinear annotate_custom_sharding shard_as wrap_if_sharded "
    "xla_patched_nn_linear_forward"
)
_USE_MARKS = "Use `Mesh` and `mark_sharding`."
_USE_JAX = "Write it in JAX, and use `call_jax`."
_USE_PYTHON = "Use Python's standard library."

# The module, some of its names or submodules, and the advice.
_GROUPS = (
    ("", "tf_saved_model_integration", "Export StableHLO with `stablehlo`."),
    ("", "version", "Use `__version__`."),
    ("amp.syncfree", "adam adamw sgd", "Import the classes from `amp.syncfree`."),
    ("core", "dynamo_bridge", "`torch.compile` needs no import."),
    ("core", "xla_env_vars", "Write the variable's name as a string."),
    ("core", "xla_op_registry", _USE_JAX),
    (
        "core.functions",
        "AllGather AllReduce AllReduceSumLayer SyncBatchNorm distributed_mm",
        "Build on `all_gather` and `all_reduce`, or use SPMD.",
    ),
    (
        "core.xla_builder",
        "Op Shape Type computation_from_module_proto create_builder create_computation "
        "create_placeholder_tensor get_computation_hlo mkleaf mkop mkparam mkshape tensor_shape "
        "xla_computation_as_func",
        _USE_JAX,
    ),
    (
        "core.xla_model",
        "all_gather_bucketized all_reduce_bucketized_gradients reduce_scatter_bucketized",
        "Use the collective without buckets.",
    ),
    ("core.xla_model", "recv send", "Use `collective_permute`, or those of `torch.distributed`."),
    ("core.xla_model", "do_on_ordinals", "Test `runtime.global_ordinal()`."),
    ("core.xla_model", "xla_rendezvous", "Use `rendezvous`."),
    ("core.xla_model", "xla_replication_devices", "Use `runtime.world_size()`."),
    ("core.xla_model", "get_stablehlo_bytecode", "Use `get_stablehlo`, or export a program."),
    ("core.xla_model", "ToXlaTensorArena", "Use `send_cpu_data_to_device`."),
    ("core.xla_model", "check_view_sharing", "Views are saved as on the CPU."),
    (
        "debug",
        "frame_parser_util graph_saver metrics_compare_utils metrics_saver model_comparator",
        "Use `debug.explain`, `XLA_SAVE_TENSORS_FILE` or `XLA_METRICS_FILE`.",
    ),
    ("debug.profiler", "get_tracer_marked_step set_tracer_marked_step", "Use `StepTrace`."),
    ("distributed", "data_parallel", "Use `launch`."),
    (
        "distributed.fsdp",
        "consolidate_sharded_ckpts state_dict_utils xla_flatten_params_wrapper "
        "xla_fully_sharded_data_parallel",
        "Import the names from `distributed.fsdp`.",
    ),
    ("distributed.parallel_loader", "PerDeviceLoader", "Use `MpDeviceLoader`."),
    (
        "distributed.spmd",
        f"{_SHARDING_NAMES} api auto_policy debugging xla_distribute_module xla_distribute_tensor",
        _USE_MARKS,
    ),
    ("distributed.spmd.xla_sharding", _SHARDING_NAMES, _USE_MARKS),
    ("distributed.xla_backend", "new_xla_process_group", "Use `torch.distributed.new_group`."),
    ("distributed.xla_multiprocessing", "MpSerialExecutor", "Use a file lock, or `rendezvous`."),
    (
        "distributed.xla_multiprocessing",
        "create_optimized_replica_groups",
        "List the ranks in `groups`.",
    ),
    ("experimental", "pallas_kernels splash_attention stablehlo_custom_call", _USE_JAX),
    ("experimental", "callback", "Use `add_step_closure` with `run_async=True`."),
    ("experimental", "dynamo_mark_sharding", _USE_MARKS),
    ("experimental", "dynamo_set_buffer_donor", "What a step overwrites is always donated."),
    ("experimental", "eager", "Import the functions from `experimental`."),
    ("experimental", "pjrt_backend", "Import `distributed.xla_backend`."),
    ("experimental", "plugins", "The platforms are CPU, CUDA and TPU."),
    (
        "experimental",
        "mark_pattern_utils quantized unbounded_dynamism_export xla_dynamic_reshape_ops xla_marker "
        "xla_mlir_debuginfo xla_quantized_matmul",
        "There are no composites. Use `dynamic_shapes` to export, and torchao to quantize.",
    ),
    ("runtime", "get_master_ip", "Read `MASTER_ADDR`."),
    ("runtime", "get_num_cached_compilation_graph", "Use the counter `UncachedCompile`."),
    (
        "runtime",
        "global_runtime_device_attributes runtime_device_attributes",
        "Ask `jax.devices()`.",
    ),
    (
        "stablehlo",
        "InputLocation StableHLOFunc StableHLOFunctionMeta StableHLOModelBundle VariableSignature "
        "VariableType",
        "Use the methods of `StableHLOGraphModule`.",
    ),
    ("test.test_utils", "mp_test", "Use `launch`."),
    ("utils", "buffer_donor_context", "What a step overwrites is always donated."),
    ("utils", "checkpoint_tagger closures keyd_queue", _USE_PYTHON),
    (
        "utils.checkpoint",
        "CheckpointFunction get_device_states set_device_states",
        "Use those of `torch.utils.checkpoint`.",
    ),
    (
        "utils.utils",
        "Cleaner DataWrapper FnDataGenerator LazyProperty TimedScope TmpFolder as_list eprint "
        "flatten_nested_tuple for_each_instance for_each_instance_rewrite get_free_tcp_ports "
        "get_print_fn list_copy_append null_print parallel_work shape timed",
        _USE_PYTHON,
    ),
)

ADVICE = {
    f"{module}.{name}".lstrip("."): advice
    for module, names, advice in _GROUPS
    for name in names.split()
}

_PAGE = "docs/reference/torch_xla.md, in the source of torch_xlaplugin, has every name's status."


def explanation(path: str) -> str:
    """`path` is a dotted name within the package."""
    if advice := ADVICE.get(path):
        return f"torch_xla has {path}, but torch_xlaplugin does not. {advice} {_PAGE}"
    return f"torch_xlaplugin does not have all the names of torch_xla. {_PAGE}"
