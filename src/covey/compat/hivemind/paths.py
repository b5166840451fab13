"""Where each name of Hivemind 0.9, 1.0 and 1.1 is to be found. `finder` explains the form."""

_HERE = "covey.compat.hivemind"


def _joined(*tables: dict[str, str]) -> dict[str, str]:
    homes = {home for table in tables for home in table}
    return {home: " ".join(table[home] for table in tables if home in table) for home in homes}


_DHT = {
    f"{_HERE}.dht": "DHT",
    f"{_HERE}.node": "DHTNode",
    "covey.dht": "DHTID",
    "typing": "DHTValue=Any DHTKey=Any Subkey=Any",
}
_VALIDATORS = {
    "covey.dht": "BytesWithPublicKey CompositeValidator DHTRecord RSASignatureValidator RecordValidatorBase "
    "SchemaValidator"
}
_AVERAGING = {
    f"{_HERE}.averaging": "DecentralizedAverager",
    "covey.averaging": "AveragingMode AveragingStage StepControl load_balance_peers",
    "covey.errors": "AllreduceException=AveragingError MatchmakingException=GroupingError",
}
_COMPRESSION = {
    "covey.compression": "AdaptiveCompressionBase BlockwiseQuantization CompressionBase "
    "Float16Compression NoCompression PerTensorCompression Quantile8BitQuantization RoleAdaptiveCompression "
    "ScaledFloat16Compression SizeAdaptiveCompression TensorRole Uniform8BitQuantization deserialize_torch_tensor "
    "serialize_torch_tensor",
    f"{_HERE}.enums": "CompressionType",
    f"{_HERE}.tensors": "CompressionInfo",
}
_OPTIM = {
    f"{_HERE}.optim.optimizer": "GradientAverager Optimizer PowerSGDGradientAverager ProgressTracker "
    "TrainingStateAverager",
    f"{_HERE}.optim.training_averager": "TrainingAverager",
    f"{_HERE}.optim.collaborative": "CollaborativeAdaptiveOptimizer CollaborativeOptimizer",
    f"{_HERE}.optim.decentralized": "DecentralizedAdam DecentralizedOptimizer DecentralizedSGD",
    "covey.optim": "GradScaler HivemindGradScaler=GradScaler",
    f"{_HERE}.utils": "PerformanceEMA",
    "torch.optim": "TorchOptimizer=Optimizer",
    "torch.optim.lr_scheduler": "LRSchedulerBase=LRScheduler",
    "typing": "GradientAveragerFactory=Any OptimizerFactory=Any ParamGroups=Any Parameters=Any SchedulerFactory=Any",
}
_MOE = {
    f"{_HERE}.moe.servers": "ExpertBackend ModuleBackend Server background_server",
    f"{_HERE}.moe.experts": "RemoteExpert batch_create_remote_experts create_remote_experts get_experts",
    f"{_HERE}.moe.searchers": "FLAT_EXPERT MoEBeamSearcher RemoteMixtureOfExperts RemoteSwitchMixtureOfExperts "
    "UID_DELIMITER",
    f"{_HERE}.moe.layers": "add_custom_models_from_file name_to_block name_to_input",
    f"{_HERE}.moe.expert_files": "load_experts",
    "covey.moe": "ExpertInfo declare_experts register_expert_class store_experts",
    "covey.moe.uids": "is_valid_prefix is_valid_uid split_uid",
    "builtins": "Coordinate=int ExpertPrefix=str ExpertUID=str Score=float",
}
_P2P = {
    f"{_HERE}.p2p": "P2P P2PContext PeerInfo",
    f"{_HERE}.servicer": "ServicerBase StubBase",
    "covey.net": "PeerID",
    "covey.errors": "P2PDaemonError=UnreachableError P2PHandlerError=RemoteError",
}
_UTILS = {
    f"{_HERE}.utils": "MAX_DHT_TIME_DISCREPANCY_SECONDS MPFuture MSGPackSerializer PerformanceEMA as_aiter "
    "increase_file_limit use_hivemind_log_handler",
    f"{_HERE}.addresses": "LOCALHOST choose_ip_address find_open_port=get_free_port get_free_port log_visible_maddrs",
    f"{_HERE}.tensors": "BatchTensorDescriptor DUMMY_BATCH_SIZE TensorDescriptor nested_compare nested_flatten "
    "nested_map nested_pack",
    "covey.utils": "ValueWithExpiration get_dht_time get_logger",
    "covey.utils.crypto": "RSAPrivateKey RSAPublicKey",
    "covey.net": "AccessToken Multiaddr TokenAuthorizerBase",
    "builtins": "DHTExpiration=float Endpoint=str",
}

# Hivemind's modules import much of one another, and programs take names from any, so each has all of its package's.
_PACKAGES = {
    "dht": (_joined(_DHT, _VALIDATORS), "crypto dht node routing schema validation"),
    "averaging": (_AVERAGING, "allreduce averager control load_balancing matchmaking partition"),
    "compression": (_COMPRESSION, "adaptive base floating quantization serialization"),
    "optim": (
        _OPTIM,
        "adaptive collaborative grad_averager grad_scaler optimizer performance_ema power_sgd_averager "
        "progress_tracker simple state_averager training_averager",
    ),
    "moe": (
        _MOE,
        "client client.beam_search client.expert client.moe client.switch_moe expert_uid server server.checkpoints "
        "server.dht_handler server.expert_backend server.layers server.layers.custom_experts server.module_backend "
        "server.server",
    ),
    "p2p": (
        _P2P,
        "p2p_daemon p2p_daemon_bindings p2p_daemon_bindings.control p2p_daemon_bindings.datastructures "
        "p2p_daemon_bindings.utils servicer",
    ),
    "utils": (
        _UTILS,
        "asyncio auth crypto limits logging mpfuture multiaddr nested networking performance_ema serializer "
        "tensor_descr timed_storage",
    ),
}

PATHS = {
    f"hivemind.{package}.{module}".rstrip("."): names
    for package, (names, modules) in _PACKAGES.items()
    for module in ["", *modules.split()]
} | {
    "hivemind": _joined({f"{_HERE}.utils": "__version__"}, _DHT, _AVERAGING, _COMPRESSION, _OPTIM, _MOE, _P2P, _UTILS),
    "hivemind.averaging.training": _OPTIM,
    "hivemind.client": _joined(_AVERAGING, _MOE),
    "hivemind.client.averaging": _AVERAGING,
    "hivemind.server": _MOE,
    "hivemind.utils.compression": _COMPRESSION,
    "hivemind.proto.auth_pb2": {"covey.net": "AccessToken"},
    "hivemind.proto.runtime_pb2": {f"{_HERE}.enums": "CompressionType"},
    "hivemind.hivemind_cli.run_dht": {"covey.compat.hivemind_commands": "main=run_dht"},
    "hivemind.hivemind_cli.run_server": {"covey.compat.hivemind_commands": "main=run_server"},
}
