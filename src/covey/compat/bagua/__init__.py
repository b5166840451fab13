"""Bagua's import paths and commands. This module loads without torch."""

_HERE, _API = __name__, "bagua.torch_api"
_CLUSTER, _DATA = "covey.cluster", "covey.data"

_COLLECTIVES = """
    ReduceOp send recv broadcast barrier reduce reduce_inplace allreduce allreduce_inplace allgather allgather_inplace
    gather gather_inplace scatter scatter_inplace reduce_scatter reduce_scatter_inplace alltoall alltoall_inplace
    alltoall_v alltoall_v_inplace
"""
_RANKS = "get_rank get_world_size get_local_rank get_local_size"
_SAMPLERS = "LoadBalancingDistributedSampler LoadBalancingDistributedBatchSampler"
_EXTENSION = {_CLUSTER: "Algorithm GlobalAlgorithmRegistry", f"{_HERE}.extension": "AlgorithmImpl"}
_CHECKPOINTS = {_CLUSTER: "save_checkpoint", f"{_HERE}.checkpoint": "load_checkpoint"}
_WRAPPER = {f"{_HERE}.wrapping": "DistributedDataParallel DistributedDataParallel_V1_9_0=DistributedDataParallel"}

PATHS: dict[str, dict[str, str]] = {
    "bagua": {"covey": "__version__"},
    "bagua.version": {"covey": "__version__"},
    "bagua.distributed.launch": {f"{_HERE}.launchers": "main=launch"},
    "bagua.distributed.run": {f"{_HERE}.launchers": "main=run"},
    "bagua.script.baguarun": {f"{_HERE}.launchers": "main=baguarun"},
    _API: {
        _CLUSTER: f"{_COLLECTIVES} {_RANKS}",
        f"{_HERE}.communication": "init_process_group",
        f"{_HERE}.backend": "get_backend",
        "torch": "BaguaTensor=Tensor",
        "torch.nn": "BaguaModule=Module",
    },
    f"{_API}.env": {
        _CLUSTER: f"{_RANKS} get_node_rank",
        f"{_HERE}.variables": """
            get_master_addr get_default_bucket_size get_bagua_service_port is_report_metrics_switch_on
            get_autotune_level get_autotune_max_samples get_autotune_sampling_confidence_time_s
            get_autotune_warmup_time_s get_autotune_server_wait_time get_is_output_autotune_log find_free_network_port
        """,
    },
    f"{_API}.communication": {
        _CLUSTER: f"{_COLLECTIVES} broadcast_object is_initialized new_group from_torch_group",
        f"{_CLUSTER}.comm.groups": "BaguaProcessGroup=ProcessGroup _get_default_group=default_group",
        f"{_HERE}.backend": "get_backend",
        f"{_HERE}.communication": """
            init_process_group broadcast_coalesced allreduce_coalesced_inplace CommMember comm=CommMember
        """,
    },
    f"{_API}.tensor": {"torch": "BaguaTensor=Tensor"},
    f"{_API}.bucket": {f"{_HERE}.bucket": "BaguaBucket"},
    f"{_API}.utils": {f"{_HERE}.tensors": "check_contiguous get_flattened_tensor"},
    f"{_API}.distributed": {"torch.nn": "BaguaModule=Module"},
    f"{_API}.ddp_compatible": _WRAPPER,
    f"{_API}.data_parallel": _WRAPPER,
    f"{_API}.data_parallel.distributed": _WRAPPER | {f"{_CLUSTER}.comm.groups": "to_bagua_process_group=as_group"},
    f"{_API}.data_parallel.bagua_distributed": {f"{_HERE}.wrapping": "BaguaDistributedDataParallel"},
    f"{_API}.data_parallel.functional": {_CLUSTER: "all_reduce ReduceOp"},
    f"{_API}.algorithms": _EXTENSION,
    f"{_API}.algorithms.base": _EXTENSION,
    f"{_API}.algorithms.gradient_allreduce": {
        _CLUSTER: "GradientAllReduceAlgorithm",
        f"{_HERE}.algorithms": "GradientAllReduceAlgorithmImpl",
    },
    f"{_API}.algorithms.bytegrad": {_CLUSTER: "ByteGradAlgorithm", f"{_HERE}.algorithms": "ByteGradAlgorithmImpl"},
    f"{_API}.algorithms.decentralized": {
        _CLUSTER: "DecentralizedAlgorithm LowPrecisionDecentralizedAlgorithm",
        f"{_HERE}.algorithms": "DecentralizedAlgorithmImpl LowPrecisionDecentralizedAlgorithmImpl",
    },
    f"{_API}.algorithms.q_adam": {
        _CLUSTER: "QAdamAlgorithm QAdamOptimizer",
        f"{_HERE}.algorithms": "QAdamAlgorithmImpl",
    },
    f"{_API}.algorithms.async_model_average": {
        _CLUSTER: "AsyncModelAverageAlgorithm",
        f"{_HERE}.algorithms": "AsyncModelAverageAlgorithmImpl",
    },
    f"{_API}.checkpoint": _CHECKPOINTS,
    f"{_API}.checkpoint.checkpointing": _CHECKPOINTS,
    f"{_API}.contrib": {_CLUSTER: "fuse_optimizer", _DATA: _SAMPLERS, f"{_HERE}.contrib": "CacheLoader CachedDataset"},
    f"{_API}.contrib.fuse.optimizer": {_CLUSTER: "fuse_optimizer", f"{_HERE}.contrib": "is_fused_optimizer"},
    f"{_API}.contrib.sync_batchnorm": {_CLUSTER: "SyncBatchNorm"},
    f"{_API}.contrib.load_balancing_data_loader": {_DATA: _SAMPLERS},
    f"{_API}.contrib.cache_loader": {f"{_HERE}.contrib": "CacheLoader"},
    f"{_API}.contrib.cached_dataset": {f"{_HERE}.contrib": "CachedDataset"},
    f"{_API}.contrib.utils.store": {_DATA: "Store ClusterStore"},
    f"{_API}.contrib.utils.redis_store": {_DATA: "RedisStore"},
    f"{_API}.moe": {_CLUSTER: "MoE is_moe_param"},
    f"{_API}.model_parallel.moe": {_CLUSTER: "MoE is_moe_param"},
    f"{_API}.model_parallel.moe.layer": {_CLUSTER: "MoE"},
    f"{_API}.model_parallel.moe.utils": {_CLUSTER: "is_moe_param"},
}

COMMANDS: dict[str, tuple[str, str]] = {"baguarun": (f"{_HERE}.launchers", "baguarun")}


def prepare() -> None:
    """What `install` does beside the imports."""
    from covey.compat.bagua.patches import add_methods

    add_methods()
