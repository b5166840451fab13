"""Experts that servers host, and that trainers find and call through the DHT."""

from covey.moe.client.beam_search import MoEBeamSearcher
from covey.moe.client.mixture import RemoteMixtureOfExperts
from covey.moe.client.remote_expert import RemoteExpert, create_remote_experts, get_experts
from covey.moe.client.switch import RemoteSwitchMixtureOfExperts
from covey.moe.discovery import declare_experts
from covey.moe.schema import BatchTensorDescriptor
from covey.moe.server.backend import ModuleBackend
from covey.moe.server.checkpoints import load_experts, store_experts
from covey.moe.server.layers import register_expert_class
from covey.moe.server.service import Server, background_server
from covey.moe.uids import ExpertInfo

__all__ = [
    "BatchTensorDescriptor",
    "ExpertInfo",
    "MoEBeamSearcher",
    "ModuleBackend",
    "RemoteExpert",
    "RemoteMixtureOfExperts",
    "RemoteSwitchMixtureOfExperts",
    "Server",
    "background_server",
    "create_remote_experts",
    "declare_experts",
    "get_experts",
    "load_experts",
    "register_expert_class",
    "store_experts",
]
